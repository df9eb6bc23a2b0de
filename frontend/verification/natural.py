"""Finds the calls that a task makes for natural inputs, which can reach values that random ones do not."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce, stream
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.frontend.eager.running import copied, run_eagerly
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.inputs.natural import SENTENCES, write_voice
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.prepared import PreparedTask, TestCall
from ptekit.frontend.tasks.base.session import Query, Session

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

    def run_first_that_fits(queries: Iterator[Query]) -> None:
        for query in queries:
            try:
                task.run(session.asking(query))
                return
            except UsageError as error:
                refusal = error
        raise refusal

    try:
        with announce.listening(None), stream.listening(None), tempfile.TemporaryDirectory() as folder:
            if task.takes is Kind.RECORDING:
                voice = write_voice(Path(folder, "voice.wav"))
                task.run(session.asking(Query(recording=voice, max_tokens=_TRANSCRIPT_TOKENS)))
            else:
                for sentence in SENTENCES[:1] if is_brief else SENTENCES:
                    run_first_that_fits(_ever_shorter(sentence))
    except PtekitError as error:
        unchecked.append(f"{'some ' if calls else ''}{NATURAL}, since {error}")
    return calls


def _ever_shorter(sentence: str) -> Iterator[Query]:
    """Yields a sentence and then its starts, for a file with a short context, and last without a template."""
    words = sentence.split()
    for is_raw in (False, True):
        count = len(words)
        while count:
            yield Query(" ".join(words[:count]), raw=is_raw, max_tokens=_REPLY_TOKENS)
            count //= 2
