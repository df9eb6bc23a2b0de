"""How far two results may differ, and how far they do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.execution import tolerances


def is_ordinary(x: torch.Tensor) -> torch.Tensor:
    """Masks hold the lowest float, beside which no other value would count."""
    return x.abs() < min(1e30, torch.finfo(x.dtype).max)


class Difference(NamedTuple):
    # The largest difference, over the largest value.
    error: float | None = None
    # What is wrong, if anything.
    fault: str | None = None
    # The error that would still have passed.
    allowed: float = 0.0
    cosine: float | None = None


def require_tolerances(*limits: float) -> None:
    if not all(0 <= limit < math.inf for limit in limits):
        raise UsageError("a tolerance must be a finite number, 0 or more")


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    # Whether each slice along each axis is held to its own largest value too.
    by_slice: bool = False
    # The step between 16-bit numbers, over their size. Noise below it hides in their rounding.
    resolution: float = 0.0

    def compare(self, actual: Any, expected: Any, approximated: Sequence[Any] = ()) -> Difference:
        """`approximated` has other results that count as right. They widen the tolerance where they stray."""
        if not all(isinstance(value, torch.Tensor | int | float) for value in (actual, expected)):
            return Difference(
                fault=None
                if type(actual) is type(expected) and actual == expected
                else f"is not {expected!r}"
            )
        if torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype != expected.dtype:
            return Difference(fault=f"is {actual.dtype}, not {expected.dtype}")
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        if actual.shape != expected.shape:
            return Difference(fault=f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
        others = [other for other in map(torch.as_tensor, approximated) if other.shape == expected.shape]
        return self.compare_values(actual, expected, others)

    def compare_values(
        self, actual: torch.Tensor, expected: torch.Tensor, approximated: Sequence[torch.Tensor] = ()
    ) -> Difference:
        if expected.is_complex():
            actual, expected, *approximated = map(torch.view_as_real, (actual, expected, *approximated))
        if not expected.is_floating_point() or not expected.numel():
            # Rounding can tip a comparison, or the choice of the largest.
            wrong, *tipped = (int((other != expected).sum()) for other in (actual, *approximated))
            if wrong > tolerances.NOISE_FACTOR * max(tipped, default=0):
                return Difference(fault=f"differs in {wrong} of {expected.numel()} elements")
            return Difference(error=None if wrong else 0.0)
        ordinary = is_ordinary(expected)
        same = torch.isclose(actual.double(), expected.double(), rtol=self.rtol, atol=0, equal_nan=True)
        if not bool((ordinary & actual.isfinite() | same).all()):
            return Difference(
                fault="has infinities, NaNs or huge values where eager does not, or the reverse"
            )
        actual, expected = (x.where(ordinary, 0).double() for x in (actual, expected))
        noise = torch.zeros_like(expected)
        for other in approximated:
            noise = noise.maximum((other - expected).where(ordinary, 0).abs().nan_to_num(0, 0, 0))
        gaps, sizes = (actual - expected).abs(), expected.abs()
        gap, largest = float(gaps.max()), float(sizes.max())
        allowed = self.rtol * largest + tolerances.NOISE_FACTOR * float(noise.max())
        if gap > allowed + self.atol:
            fault: str | None = f"is off by {gap:.3g}, where the largest value is {largest:.3g}"
        else:
            fault = (
                next(self._slice_faults(gaps, sizes, noise, len(approximated)), None)
                if self.by_slice
                else None
            )
        lengths = float(actual.norm() * expected.norm())
        cosine = float((actual * expected).sum()) / lengths if lengths else None
        return Difference(gap / (largest or 1), fault, allowed / largest if largest else self.rtol, cosine)

    def _slice_faults(
        self, gaps: torch.Tensor, sizes: torch.Tensor, noise: torch.Tensor, runs: int
    ) -> Iterator[str]:
        floor = self.atol + tolerances.SLICE_FLOOR * min(1, float(sizes.max()))
        for axis, count in enumerate(gaps.shape):
            gap, size, strayed = (x.movedim(axis, 0).reshape(count, -1).amax(1) for x in (gaps, sizes, noise))
            strayed = strayed.maximum(self.resolution * size)
            # The fewer the samples of the noise, the further their largest may fall short of it.
            margin = tolerances.SLICE_NOISE_FACTOR + 800 / max(1, runs * gaps.numel() // count) ** 2
            for index in (gap > self.rtol * size + margin * strayed + floor).nonzero().flatten()[:1]:
                yield (
                    f"is off by {gap[index]:.3g} at index {index} of axis {axis}, "
                    f"where the largest value is {size[index]:.3g}"
                )

    def agree(self, actual: Sequence[Any], expected: Sequence[Any]) -> bool:
        """A program also returns the inputs that it writes to, ahead of its results."""
        results = actual[len(actual) - len(expected) :]
        return len(actual) >= len(expected) and not any(
            each.fault for each in map(self.compare, results, expected)
        )
