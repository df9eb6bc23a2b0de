"""Steps from logits to scores and classes."""

from dataclasses import dataclass

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class Softmax(Step, name="softmax"):
    """Turns an output's logits into scores that add up to 1 along `axis`."""

    output: str = "logits"
    axis: int = -1


@dataclass(frozen=True)
class Sigmoid(Step, name="sigmoid"):
    """Turns each of an output's logits into a score of its own, `1 / (1 + exp(-x))`."""

    output: str = "logits"


@dataclass(frozen=True)
class TakeOutput(Step, name="take_output"):
    """Takes an output as it is. It already holds scores, or an embedding."""

    output: str


@dataclass(frozen=True)
class TopK(Step, name="top_k"):
    """Keeps the `k` highest scores, the highest first. Each one's index is its place in `labels`."""

    k: int = 5
