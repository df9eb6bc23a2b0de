"""Finds the calls that a task makes for natural inputs, which can reach values that random ones do not."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce, stream
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.frontend.eager.running import copied, run_eagerly
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.inputs.natural import (
    PHOTO_PROMPT,
    PHOTO_SIZES,
    SENTENCES,
    write_photo,
    write_voice,
)
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.prepared import PreparedTask, TestCall
from ptekit.frontend.tasks.base.session import Query, Session
from ptekit.frontend.tasks.base.task import Task

# The origin of these calls' inputs, as the result names it.
NATURAL = "natural inputs"
# A reply is cut short, since each of its tokens is a call. A transcript starts with up to four markers.
_REPLY_TOKENS = 2
_TRANSCRIPT_TOKENS = 6


def natural_calls(
    path: Path, record: TaskRecord, prepared: PreparedTask, unchecked: list[str], *, is_brief: bool
) -> dict[str, list[TestCall]]:
    """Runs the task as `ptekit run` does, with each method's reference in place of the file.

    Returns the calls that it made, by method. With `is_brief`, they are for one input alone.
    """
    announce("running the model on natural inputs")
    task = load_task(record.task)
    calls: dict[str, list[TestCall]] = defaultdict(list)

    def call_reference(method: str, inputs: Sequence[Any]) -> list[Any]:
        output = run_eagerly(prepared.methods[method].reference.module, inputs, {})
        calls[method].append(TestCall(NATURAL, copied(tuple(inputs))))
        return tree_leaves(output)

    session = Session(path, record, Query(), call_reference)

    def run_first_that_fits(queries: Iterable[Query]) -> None:
        for query in queries:
            try:
                task.run(session.asking(query))
                return
            except UsageError as error:
                refusal = error
        raise refusal

    try:
        with announce.listening(None), stream.listening(None), tempfile.TemporaryDirectory() as folder:
            for queries in islice(_natural_inputs(task, Path(folder)), 1 if is_brief else None):
                run_first_that_fits(queries)
    except PtekitError as error:
        unchecked.append(f"{'some ' if calls else ''}{NATURAL}, since {error}")
    return calls


def _natural_inputs(task: Task, folder: Path) -> Iterator[Iterable[Query]]:
    """Yields each input as the queries to try in turn. Recordings and photos are written into `folder`."""
    if task.takes is Kind.RECORDING:
        yield [Query(recording=write_voice(folder / "voice.wav"), max_tokens=_TRANSCRIPT_TOKENS)]
    elif task.takes is Kind.PHOTO:
        for size in PHOTO_SIZES:
            photo = write_photo(folder / "photo.png", size)
            # A task that has both photos and a tokenizer answers a prompt about the photo.
            queries = _ever_shorter(PHOTO_PROMPT) if task.has_tokenizer else [Query()]
            yield (replace(query, photo=photo) for query in queries)
    else:
        for sentence, following in zip(SENTENCES, (*SENTENCES[1:], SENTENCES[0]), strict=True):
            yield _ever_shorter(sentence, [following] if task.takes_passages else [])


def _ever_shorter(sentence: str, passages: Sequence[str] = ()) -> Iterator[Query]:
    """Yields a sentence and then its starts, for a file with a short context, and last without a template.

    The passages are cut to as many words as the sentence.
    """
    for is_raw in (False, True):
        count = len(sentence.split())
        while count:
            prompt, *starts = (" ".join(text.split()[:count]) for text in (sentence, *passages))
            yield Query(prompt, passages=tuple(starts), raw=is_raw, max_tokens=_REPLY_TOKENS)
            count //= 2
