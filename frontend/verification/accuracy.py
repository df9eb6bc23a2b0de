"""Scores a file on the user's own data, one input after another."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.channels import announce, stream, warn_early
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.frontend.execution.measures import (
    COSINE,
    TOP_1_AGREEMENT,
    Measure,
    Outputs,
    Score,
    mean_loss,
)
from ptekit.frontend.sources.inputs.datasets import Dataset
from ptekit.frontend.tasks.base.task import Incomparable
from ptekit.frontend.verification.findings import Accuracy, InputLoss

# A log has no spinner, so a long run also prints a line this often.
_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Case:
    """One input of the user's data."""

    name: str
    # It runs the input through the model's own library and through the file.
    run: Callable[[], Outputs]
    text: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """The user's data, ready to be run."""

    measure: Measure
    cases: Sequence[Case]
    dataset: Dataset
    # The names of a classifier's classes, if the file has them.
    labels: Sequence[str] = ()


@torch.no_grad()
def measure_accuracy(evaluation: Evaluation, max_loss: float | None) -> Accuracy:
    """Runs every case. A RuntimeFailure names the input on which the file failed."""
    measure = evaluation.measure
    scores = []
    inputs = []
    for case in _with_progress(evaluation.cases):
        details = {}
        try:
            with blaming(case.name), announce.listening(None), stream.listening(None):
                outputs = case.run()
        except Incomparable as error:
            score = Score(math.inf, fault=error.cause)
        else:
            score = measure.score(*outputs)
            details = {} if score.fault else _details(outputs, evaluation)
        scores.append(score)
        inputs.append(InputLoss(case.name, score.loss, text=case.text, fault=score.fault, **details))
    loss = mean_loss(scores)
    return Accuracy(measure.name, 1 - loss if measure.is_agreement else loss, loss, max_loss, inputs)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts the name of an input into the message of an error within the block."""
    try:
        yield
    except (RuntimeFailure, UsageError) as error:
        if name in str(error):
            raise
        kind = RuntimeFailure if isinstance(error, RuntimeFailure) else UsageError
        raise kind(f"{name}: {error}") from error
    except PtekitError:
        raise
    except Exception as error:
        raise UsageError(f"{name}: the model's library fails on it: {first_line(error)}") from error


def _details(outputs: Outputs, evaluation: Evaluation) -> dict[str, Any]:
    """Returns the two answers where they can be put in words, as fields of an `InputLoss`."""
    if isinstance(outputs.expected, str):
        return {"expected": outputs.expected, "actual": outputs.actual}
    if evaluation.measure is not TOP_1_AGREEMENT:
        return {}
    labels = evaluation.labels
    expected, actual = (logits.argmax(-1).flatten().tolist() for logits in outputs)
    # Of a batch, the first row that differs is shown.
    row = next((row for row in range(len(expected)) if expected[row] != actual[row]), 0)

    def class_name(index: int) -> str:
        return labels[index] if index < len(labels) else f"class {index}"

    return {
        "expected": class_name(expected[row]),
        "actual": class_name(actual[row]),
        "cosine": 1 - COSINE.score(*outputs).loss,
    }


def _with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    start = last_line = time.monotonic()
    for done, case in enumerate(cases):
        now = time.monotonic()
        text = f"measuring input {done + 1} of {len(cases)}"
        if done:
            text += f", about {(now - start) / done * (len(cases) - done):.0f} s left"
        announce(text)
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            warn_early(text)
            last_line = now
        yield case
