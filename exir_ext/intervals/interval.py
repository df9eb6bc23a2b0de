"""A closed interval of numbers, with interval arithmetic."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from ptekit.exir_ext.offload.mapped_files import release_pages


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, with both ends included. NaN is ignored."""

    low: float
    high: float

    @classmethod
    def of_dtype(cls, dtype: torch.dtype) -> Self:
        if dtype == torch.bool:
            return cls(0, 1)
        if dtype.is_floating_point or dtype.is_complex:
            return cls(-math.inf, math.inf)
        return cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Self:
        ends = [tensor.min().item(), tensor.max().item()] if tensor.numel() else [0]
        release_pages(tensor)
        return cls.around(ends)

    @classmethod
    def around(cls, numbers: Iterable[float]) -> Self:
        """Returns the least interval that holds these numbers.

        A NaN among them comes from adding opposite infinities, and may stand for anything.
        """
        numbers = list(numbers)
        if any(number != number for number in numbers):
            return cls(-math.inf, math.inf)
        return cls(min(numbers), max(numbers))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def __le__(self, other: "Interval") -> bool:
        """Says whether this interval lies within the other."""
        return other.low <= self.low and self.high <= other.high

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: "Interval") -> "Interval":
        return Interval.around([self.low + other.low, self.high + other.high])

    def __mul__(self, other: "Interval") -> "Interval":
        pairs = ((one, two) for one in (self.low, self.high) for two in (other.low, other.high))
        # Zero times infinity counts as zero.
        return Interval.around(one * two if one and two else 0 for one, two in pairs)

    def mapped(self, increasing: Callable[[float], float]) -> "Interval":
        """Applies a function that never decreases to each finite end."""
        return Interval(*(end if math.isinf(end) else increasing(end) for end in (self.low, self.high)))


ANYTHING = Interval(-math.inf, math.inf)


def is_integer(value: Any) -> bool:
    """Says whether a value is a tensor of integers. A tensor of bools is not."""
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
