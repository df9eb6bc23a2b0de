"""`text-classification`: the labels of a text or a pair, scored as transformers' pipeline scores them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ptekit.frontend.execution.measures import MEAN_SQUARED_ERROR, TOP_1_AGREEMENT, Measure, Outputs
from ptekit.frontend.records.processing.scores import Sigmoid, Softmax, TakeOutput, TopK
from ptekit.frontend.records.processing.step import Step
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.text_heads.loading import SEQUENCE_CLASSIFICATION, labels_of, load_with_head
from ptekit.frontend.tasks.text_heads.modules import SequenceHead, TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.preparing import HeadPlan, context_of, prepare_head
from ptekit.frontend.tasks.text_heads.reading import Reader, file_reader, labels_in, model_reader, texts_of
from ptekit.frontend.tasks.text_heads.windows import PASSAGE, PROMPT

_PASSAGES = Passages(0, 1, "a text, or a pair of texts")
_OUTPUTS = ("logits",)
_LABELS_PRINTED = 10
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    Softmax.step: lambda logits: logits.softmax(-1),
    Sigmoid.step: torch.sigmoid,
    TakeOutput.step: lambda logits: logits,
}


@dataclass(frozen=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True)
class Classification:
    runner: str
    # Every label, the likeliest first.
    labels: list[Label]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        lines = [f"{entry.score:<16.4f}{entry.label}" for entry in self.labels[:_LABELS_PRINTED]]
        return "\n".join([*lines, f"ran on          {self.runner}"])


def prepare(request: TaskRequest) -> PreparedTask:
    model = load_with_head(request.source, SEQUENCE_CLASSIFICATION)
    labels = labels_of(model.config)
    activation = _activation_of(model.config)
    plan = HeadPlan(
        module=SequenceHead(model, _OUTPUTS),
        reference=TextHead(model, _OUTPUTS),
        config=model.config,
        step=Tokenize(context_of(request, model), pair=(PROMPT, PASSAGE)),
        passages=_PASSAGES,
        after=[activation, TopK(len(labels))],
        labels=labels,
        settings={"activation": activation.step},
    )
    return prepare_head(request, plan)


def run(session: Session) -> Classification:
    logits = _logits(file_reader(session), session)
    scores = _ACTIVATIONS[session.record.settings["activation"]](logits).tolist()
    labels = map(Label, labels_in(session, len(scores)), scores)
    return Classification(session.runs_on, sorted(labels, key=lambda label: -label.score))


class _Evaluator:
    """Gives a text's logits from the model with its own tokenizer, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._head = TextHead(load_with_head(source, SEQUENCE_CLASSIFICATION), _OUTPUTS)

    def __call__(self, session: Session) -> Outputs:
        expected = _logits(model_reader(self._head, self._tokenizer, session.record), session)
        return Outputs(expected, _logits(file_reader(session), session))


def _measure(record: TaskRecord) -> Measure:
    """Only labels that exclude each other have a top class. With one label, it could never differ."""
    return TOP_1_AGREEMENT if record.settings["activation"] == Softmax.step else MEAN_SQUARED_ERROR


TASK = Task(prepare, run, takes_passages=True, measure_of=_measure, evaluator=_Evaluator)


def _activation_of(config: Any) -> Step:
    if config.problem_type == "regression":
        return TakeOutput("logits")
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return Sigmoid()
    return Softmax()


def _logits(reader: Reader, session: Session) -> torch.Tensor:
    (texts,) = texts_of(session, _PASSAGES)
    (reading,) = reader.read(*texts)
    return reading.outputs[0]
