"""Measures of accuracy. Each defines the loss of an input from the reference outputs and the actual ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ptekit.frontend.execution.comparison import is_ordinary


class Outputs(NamedTuple):
    """The results of one input. Each is a tensor, a list of outputs, or a text."""

    # This comes from the model's own library.
    expected: Any
    actual: Any


class Score(NamedTuple):
    """The loss of one input."""

    loss: float
    # The number of things that the loss is the mean over, such as tokens or words.
    weight: int = 1
    # Why the outputs cannot be compared, in which case the loss is infinite.
    fault: str | None = None


@dataclass(frozen=True)
class Measure:
    """One definition of loss, which is 0 for outputs that equal the reference.

    Attributes:
        name: what the field calls it.
        loss: takes one input's reference outputs and its actual ones, which match in shape and have no NaN.
        weight: takes the reference outputs, and says how much that input counts in the mean.
        is_agreement: whether the named figure is 1 - loss, as a cosine is, and not the loss itself.
    """

    name: str
    loss: Callable[[Any, Any], float]
    weight: Callable[[Any], int] = lambda _: 1
    is_agreement: bool = False

    @property
    def loss_name(self) -> str:
        return f"1 - {self.name}" if self.is_agreement else self.name

    def score(self, expected: Any, actual: Any) -> Score:
        """Scores any outputs of one input. A NaN or a wrong shape is the worst loss."""
        if fault := _first_fault(expected, actual):
            return Score(math.inf, fault=fault)
        loss = self.loss(expected, actual)
        if not math.isfinite(loss):
            return Score(math.inf, fault=f"its {self.name} is not finite")
        # Rounding can take a loss just below zero.
        return Score(max(loss, 0.0), max(self.weight(expected), 1))


def mean_loss(scores: Sequence[Score]) -> float:
    """Returns the loss of a whole data set."""
    return math.fsum(score.loss * score.weight for score in scores) / sum(score.weight for score in scores)


def _first_fault(expected: Any, actual: Any) -> str | None:
    references = tree_leaves(expected)
    results = tree_leaves(actual)
    if len(references) != len(results):
        return f"the file gives {len(results)} outputs, and the model {len(references)}"
    for reference, result in _tensor_pairs(references, results):
        if result.shape != reference.shape:
            return f"the file gives the shape {list(result.shape)}, and the model {list(reference.shape)}"
        if reference.isnan().any():
            return "the model itself gives NaN"
        if result.isnan().any():
            return "the file gives NaN"
        if ((result.isinf() | reference.isinf()) & (result != reference)).any():
            return "only one of the file and the model gives an infinity"
    return None


def _tensor_pairs(expected: Any, actual: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs the outputs that are tensors or numbers."""
    return [
        (torch.as_tensor(reference), torch.as_tensor(result))
        for reference, result in zip(tree_leaves(expected), tree_leaves(actual), strict=True)
        if isinstance(reference, torch.Tensor | int | float)
    ]


def cosine_distance(expected: Any, actual: Any) -> float:
    """Returns 1 - cosine, for the output where that is largest."""
    return max((_distance(*pair) for pair in _tensor_pairs(expected, actual)), default=0.0)


def _distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.equal(actual):
        return 0.0
    if expected.is_complex():
        return _distance(torch.view_as_real(expected), torch.view_as_real(actual))
    if not expected.is_floating_point():
        # Indices and masks have no direction, so the share of wrong elements takes the place of an angle.
        return float((expected != actual).double().mean())
    # The fill value of a mask would dwarf all other elements.
    counted = is_ordinary(expected) | is_ordinary(actual.to(expected.dtype))
    reference = expected[counted].double()
    result = actual[counted].double()
    norms = float(reference.norm() * result.norm())
    return 1 - float(reference @ result) / norms if norms else float(not reference.equal(result))


def top_1_disagreement(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Returns the share of the rows of logits in which the likeliest class is not the reference's."""
    chosen = expected.gather(-1, actual.argmax(-1, keepdim=True))
    return float((chosen < expected.amax(-1, keepdim=True)).double().mean())


def count_rows(logits: torch.Tensor) -> int:
    return math.prod(logits.shape[:-1])


def mean_squared_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float((expected.double() - actual.double()).square().mean())


COSINE = Measure("cosine", cosine_distance, is_agreement=True)
TOP_1_AGREEMENT = Measure("top-1 agreement", top_1_disagreement, count_rows, is_agreement=True)
# This is for logits that are scores of their own, with no top class among them.
MEAN_SQUARED_ERROR = Measure("mean squared error", mean_squared_error, torch.numel)
# This is for answers that are texts.
EXACT_MATCH = Measure("exact match", lambda expected, actual: float(expected != actual), is_agreement=True)
