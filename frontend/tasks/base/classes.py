"""The names of a model's classes, and how transformers' pipelines score them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.execution.measures import MEAN_SQUARED_ERROR, TOP_1_AGREEMENT, Measure
from ptekit.frontend.records.processing.scores import Sigmoid, Softmax, TakeOutput
from ptekit.frontend.records.processing.step import Step
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.session import Session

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
    # The likeliest is first.
    labels: list[Label]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        lines = [f"{entry.score:<16.4f}{entry.label}" for entry in self.labels[:_LABELS_PRINTED]]
        return "\n".join([*lines, f"ran on          {self.runner}"])


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def labels_in(session: Session, count: int) -> list[str]:
    """Returns the names of the file's classes."""
    labels = session.labels
    if len(labels) != count:
        raise UsageError(f"{session.program} has {len(labels)} labels for {count} classes")
    return labels


def label_at(session: Session, index: int) -> str:
    """Returns the name of a class. A model may have more classes than its config names."""
    labels = session.labels
    return labels[index] if 0 <= index < len(labels) else f"LABEL_{index}"


def activation_of(config: Any) -> Step:
    """Returns the step from logits to scores. A task records its name as the setting `activation`."""
    if config.problem_type == "regression":
        return TakeOutput("logits")
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return Sigmoid()
    return Softmax()


def classify(session: Session, logits: torch.Tensor, most: int | None = None) -> Classification:
    """Returns the labels with their scores, or the `most` likeliest of them."""
    scores = _ACTIVATIONS[session.record.settings["activation"]](logits).tolist()
    labels = map(Label, labels_in(session, len(scores)), scores)
    return Classification(session.runs_on, sorted(labels, key=lambda label: -label.score)[:most])


def measure_of(record: TaskRecord) -> Measure:
    """Only labels that exclude each other have a top class. With one label, it could never differ."""
    return TOP_1_AGREEMENT if record.settings["activation"] == Softmax.step else MEAN_SQUARED_ERROR
