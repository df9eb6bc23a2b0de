"""Prepares the user's data to be run through a task's file and through the model's library."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Item, Kind, read_dataset
from ptekit.frontend.sources.models.tokenizer import NoTokenizer
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Query, Session
from ptekit.frontend.tasks.base.task import Evaluator, Task
from ptekit.frontend.verification.accuracy import Case, Evaluation, blaming
from ptekit.frontend.verification.subject import Subject
from ptekit.frontend.verification.tasks import recorded_request


def task_evaluation(subject: Subject, record: TaskRecord, on: Any, runner: Runner) -> Evaluation:
    """Reads the data, refuses any input that the file cannot take, and only then loads the model."""
    if subject.method:
        raise UsageError("a task's data goes through all of its methods: leave out --method")
    path = subject.path
    data = data_file(subject.inspection, subject.data)
    request = recorded_request(record, subject.model.source, calibration=None)
    task = load_task(record.task)
    dataset = read_dataset(on, [task.takes], has_passages=task.takes_passages)
    _check_inputs(task, Session(path, record, Query(), _stop), dataset.items)

    # The file is loaded on the first call, so that a failure to load it is a finding.
    loaded = cache(partial(runner.keep, path, data))
    session = Session(path, record, Query(), lambda method, inputs: loaded()(method, inputs))
    try:
        evaluator = _load_evaluator(task, request, session)
    except Refusal as refusal:
        raise UsageError(f"{request.source.label} does not suit {record.task}: {refusal}") from None

    def run(item: Item) -> Outputs:
        return evaluator(session.asking(_query(item)))

    cases = [Case(item.name, partial(run, item), text=_query(item).prompt) for item in dataset.items]
    return Evaluation(task.measure_for(record), cases, dataset, session.labels)


def _query(item: Item) -> Query:
    if item.kind is Kind.TEXT:
        prompt, *passages = [item.value] if isinstance(item.value, str) else item.value
        return Query(prompt=prompt, passages=tuple(passages), raw=True)
    return Query(photo=item.value) if item.kind is Kind.PHOTO else Query(recording=item.value)


class _Accepted(Exception):
    """The task has made tensors of an input, and has come to call the file."""


def _stop(_method: str, _inputs: Sequence[Any]) -> NoReturn:
    raise _Accepted


def _check_inputs(task: Task, session: Session, items: Sequence[Item]) -> None:
    """Runs the task on each input up to its first call, so that a bad one shows before the long wait."""
    for number, item in enumerate(items, start=1):
        announce(f"reading input {number} of {len(items)}")
        asked = session.asking(_query(item))
        with blaming(item.name), suppress(_Accepted):
            task.run(asked)


def _load_evaluator(task: Task, request: TaskRequest, session: Session) -> Evaluator:
    if task.evaluator is None:
        return _Replay(task, request)
    try:
        return task.evaluator(request.source)
    except NoTokenizer:
        # The model was given its tokenizer at export, and the file's copy is the only one at hand.
        tokenizer = session.vocabulary.as_given_at_export()
        tokenizer.model_input_names = session.record.settings.get(
            "model_input_names", tokenizer.model_input_names
        )
        return task.evaluator(replace(request.source, given_tokenizer=tokenizer))


class _Replay:
    """The evaluator of a task that has none: it repeats each call of `run` on that method's reference."""

    def __init__(self, task: Task, request: TaskRequest) -> None:
        self._run = task.run
        self._methods = task.prepare(request).methods

    def __call__(self, session: Session) -> Outputs:
        outputs = Outputs(expected=[], actual=[])

        def call_both(method: str, inputs: Sequence[Any]) -> list[Any]:
            outputs.expected.extend(tree_leaves(self._methods[method].reference.module(*inputs)))
            actual = list(session.outputs(method, *inputs))
            outputs.actual.extend(actual)
            return actual

        self._run(session.asking(session.query, call_both))
        return outputs
