"""A range of numbers, with arithmetic."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Interval:
    """Both ends count. NaN is left out of account."""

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
        return cls.around([tensor.min().item(), tensor.max().item()] if tensor.numel() else [0])

    @classmethod
    def around(cls, numbers: Iterable[float]) -> Self:
        """A NaN among the numbers comes from adding opposite infinities, and may stand for anything."""
        numbers = list(numbers)
        if any(number != number for number in numbers):
            return cls(-math.inf, math.inf)
        return cls(min(numbers), max(numbers))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def __le__(self, other: "Interval") -> bool:
        """Says whether it lies within the other."""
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
        return Interval.around(one * two if one and two else 0 for one, two in pairs)

    def mapped(self, rising: Callable[[float], float]) -> "Interval":
        return Interval(*(end if math.isinf(end) else rising(end) for end in (self.low, self.high)))


ANYTHING = Interval(-math.inf, math.inf)


def is_integer(value: Any) -> bool:
    """Says whether a value is a tensor of integers, which one of bools is not."""
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
