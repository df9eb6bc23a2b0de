"""Measures how far a result is from the expected one, and decides whether that is close enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.execution import tolerances

# A float of this magnitude or more is taken for the fill value of a mask.
_MASK_MAGNITUDE = 1e30


def is_ordinary(x: torch.Tensor) -> torch.Tensor:
    """Marks the elements that are finite and are not a mask's fill value, which would dwarf all others."""
    return x.abs() < min(_MASK_MAGNITUDE, torch.finfo(x.dtype).max)


class Difference(NamedTuple):
    """The outcome of comparing one result with the expected one."""

    # The largest difference, relative to the largest expected value. It is None if it cannot be measured.
    error: float | None = None
    # What is wrong, as a phrase that follows the result's name. It is None if the result passes.
    fault: str | None = None
    # The largest error that would still have passed.
    allowed: float = 0.0
    # The cosine similarity of the two results.
    cosine: float | None = None


def require_tolerances(*limits: float) -> None:
    if not all(0 <= limit < math.inf for limit in limits):
        raise UsageError("a tolerance must be a finite number, 0 or more")


@dataclass(frozen=True)
class Tolerance:
    """A limit on how far a result may be from the expected one."""

    # The error that is allowed, relative to the largest expected value.
    rtol: float
    # An absolute error that is allowed in addition.
    atol: float
    # Whether each slice along each axis is also checked, relative to its own largest value.
    by_slice: bool = False
    # The relative step between 16-bit floats, if the results have such. Their rounding hides smaller noise.
    resolution: float = 0.0

    def compare(self, actual: Any, expected: Any, approximated: Sequence[Any] = ()) -> Difference:
        """Compares two results of any type.

        `approximated` holds other results that count as right. They widen the tolerance where they stray.
        """
        if not all(isinstance(value, torch.Tensor | int | float) for value in (actual, expected)):
            if type(actual) is type(expected) and actual == expected:
                return Difference()
            return Difference(fault=f"is not {expected!r}")
        if torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype != expected.dtype:
            return Difference(fault=f"is {actual.dtype}, not {expected.dtype}")
        actual = torch.as_tensor(actual)
        expected = torch.as_tensor(expected)
        if actual.shape != expected.shape:
            return Difference(fault=f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
        comparable = [other for other in map(torch.as_tensor, approximated) if other.shape == expected.shape]
        return self.compare_values(actual, expected, comparable)

    def compare_values(
        self, actual: torch.Tensor, expected: torch.Tensor, approximated: Sequence[torch.Tensor] = ()
    ) -> Difference:
        """Compares the elements of two tensors of one shape, whose dtypes may differ."""
        if expected.is_complex():
            actual, expected, *approximated = map(torch.view_as_real, (actual, expected, *approximated))
        if expected.is_floating_point() and expected.numel():
            return self._compare_floats(actual, expected, approximated)
        return _compare_exactly(actual, expected, approximated)

    def agree(self, actual: Sequence[Any], expected: Sequence[Any]) -> bool:
        """Says whether all the outputs of a call are within the tolerance."""
        # A program returns the inputs that it mutates, ahead of its results.
        mutated_count = len(actual) - len(expected)
        if mutated_count < 0:
            return False
        differences = map(self.compare, actual[mutated_count:], expected)
        return not any(difference.fault for difference in differences)

    def _compare_floats(
        self, actual: torch.Tensor, expected: torch.Tensor, approximated: Sequence[torch.Tensor]
    ) -> Difference:
        ordinary = is_ordinary(expected)
        is_close = torch.isclose(actual.double(), expected.double(), rtol=self.rtol, atol=0, equal_nan=True)
        if not bool(((ordinary & actual.isfinite()) | is_close).all()):
            return Difference(
                fault="has infinities, NaNs or huge values where eager does not, or the reverse"
            )
        actual = actual.where(ordinary, 0).double()
        expected = expected.where(ordinary, 0).double()
        # The noise of an element is the furthest that any approximated result strays there.
        noise = torch.zeros_like(expected)
        for other in approximated:
            strayed = (other - expected).where(ordinary, 0).abs()
            noise = noise.maximum(strayed.nan_to_num(nan=0, posinf=0, neginf=0))

        gaps = (actual - expected).abs()
        magnitudes = expected.abs()
        largest_gap = float(gaps.max())
        largest_value = float(magnitudes.max())
        allowed_gap = self.rtol * largest_value + tolerances.NOISE_FACTOR * float(noise.max())
        fault = None
        if largest_gap > allowed_gap + self.atol:
            fault = f"is off by {largest_gap:.3g}, where the largest value is {largest_value:.3g}"
        elif self.by_slice:
            fault = self._first_slice_fault(gaps, magnitudes, noise, noise_runs=len(approximated))
        norms = float(actual.norm() * expected.norm())
        return Difference(
            error=largest_gap / (largest_value or 1),
            fault=fault,
            allowed=allowed_gap / largest_value if largest_value else self.rtol,
            cosine=float((actual * expected).sum()) / norms if norms else None,
        )

    def _first_slice_fault(
        self, gaps: torch.Tensor, magnitudes: torch.Tensor, noise: torch.Tensor, noise_runs: int
    ) -> str | None:
        """Describes the first slice that is too far off for its own magnitude, if there is one."""
        floor = self.atol + tolerances.SLICE_FLOOR * min(1, float(magnitudes.max()))
        for axis, slice_count in enumerate(gaps.shape):
            gap = _max_per_slice(gaps, axis)
            magnitude = _max_per_slice(magnitudes, axis)
            slice_noise = _max_per_slice(noise, axis).maximum(self.resolution * magnitude)
            noise_samples = max(1, noise_runs * gaps.numel() // slice_count)
            noise_factor = tolerances.SLICE_NOISE_FACTOR + tolerances.FEW_SAMPLES_FACTOR / noise_samples**2
            is_wrong = gap > self.rtol * magnitude + noise_factor * slice_noise + floor
            if is_wrong.any():
                index = int(is_wrong.nonzero()[0])
                return (
                    f"is off by {gap[index]:.3g} at index {index} of axis {axis}, "
                    f"where the largest value is {magnitude[index]:.3g}"
                )
        return None


# Allows no error. It serves where only the size of a difference is wanted.
EXACT = Tolerance(0, 0)


def _max_per_slice(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1).amax(1)


def _compare_exactly(
    actual: torch.Tensor, expected: torch.Tensor, approximated: Sequence[torch.Tensor]
) -> Difference:
    """Compares integers or bools. Some may differ if rounding flips comparisons or argmaxes in eager too."""
    wrong = int((actual != expected).sum())
    flipped_by_rounding = max((int((other != expected).sum()) for other in approximated), default=0)
    if wrong > tolerances.NOISE_FACTOR * flipped_by_rounding:
        return Difference(fault=f"differs in {wrong} of {expected.numel()} elements")
    return Difference(error=None if wrong else 0.0)
