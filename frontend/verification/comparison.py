"""How far two results may differ, and how far they do."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Over the largest output. Each is some ten times what whole models lose to rounding.
_BY_DTYPE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def default_rtol(dtypes: Iterable[torch.dtype], approximations: Mapping[str, float]) -> tuple[float, str]:
    """And the cause of it."""
    causes = {
        str(dtype).removeprefix("torch."): _BY_DTYPE[dtype]
        for dtype in (torch.float32, *dtypes)
        if dtype in _BY_DTYPE
    }
    cause, rtol = max({**causes, **approximations}.items(), key=lambda item: item[1])
    return rtol, f"for {cause}"


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def compare(self, actual: Any, expected: Any) -> tuple[float | None, str | None]:
        """The error over the largest value, and what is wrong, if anything."""
        if actual is None or isinstance(actual, str) or expected is None or isinstance(expected, str):
            return None, None if type(actual) is type(
                expected
            ) and actual == expected else f"is not {expected!r}"
        if (
            isinstance(actual, torch.Tensor)
            and isinstance(expected, torch.Tensor)
            and actual.dtype != expected.dtype
        ):
            return None, f"is {actual.dtype}, not {expected.dtype}"
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        if actual.shape != expected.shape:
            return None, f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return self.compare_values(actual, expected)

    def compare_values(self, actual: torch.Tensor, expected: torch.Tensor) -> tuple[float | None, str | None]:
        if expected.is_complex():
            actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
        if not expected.is_floating_point() or not expected.numel():
            wrong = int((actual != expected).sum())
            return (None, f"differs in {wrong} of {expected.numel()} elements") if wrong else (0.0, None)
        actual, expected = actual.double(), expected.double()
        # Masks hold the lowest float, beside which no other difference would count.
        is_ordinary = expected.abs() < 1e30
        same = torch.isclose(actual, expected, rtol=self.rtol, atol=0, equal_nan=True)
        if not bool((is_ordinary & actual.isfinite() | same).all()):
            return None, "has infinities, NaNs or huge values where eager does not, or the reverse"
        difference = float((actual - expected).where(is_ordinary, 0).abs().max())
        largest = float(expected.where(is_ordinary, 0).abs().max())
        error = difference / largest if largest else difference
        is_close = difference <= self.rtol * largest + self.atol
        return (
            error,
            None if is_close else f"is off by {difference:.3g}, where the largest value is {largest:.3g}",
        )

    def compare_all(self, actual: Sequence[Any], expected: Sequence[Any]) -> tuple[float | None, str | None]:
        """A program also returns the inputs that it writes to, ahead of its results."""
        if len(actual) < len(expected):
            return None, f"it returns {len(actual)} values, not {len(expected)}"
        outcomes = list(map(self.compare, actual[len(actual) - len(expected) :], expected))
        errors = [error for error, _ in outcomes if error is not None and math.isfinite(error)]
        faults = (f"output {position} {fault}" for position, (_, fault) in enumerate(outcomes) if fault)
        return max(errors, default=None), next(faults, None)
