"""The quantization parameters of an int8 activation."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.operators import round_to_grid, rounded_to_grid
from ptekit.exir_ext.graph.operators import arguments, aten_op

_LEAST_SCALE = torch.finfo(torch.float32).tiny
# A grid is this much narrower than its range, so that both ends of a clamp saturate it despite rounding.
_NARROWING = 1 - 2**-20


class Grid(NamedTuple):
    """Says that each integer `q` from `low` to `high` stands for `(q - zero) * scale`."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127

    @classmethod
    def covering(cls, least: float, largest: float) -> Self | None:
        """Returns the grid for a range that includes zero, or None if that range is empty or infinite."""
        scale = float(torch.tensor((largest - least) / 255 * _NARROWING))
        return cls(scale, -128 - round(least / scale)) if _LEAST_SCALE < scale < math.inf else None

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the largest value on the grid."""
        return (self.low - self.zero) * self.scale, (self.high - self.zero) * self.scale

    def clamped(self, least: float, largest: float) -> "Grid":
        """Returns the grid that saturates where a clamp to this range, and then this grid, would."""
        steps = rounded_to_grid(torch.tensor([least, largest]), *self) / self.scale
        low, high = (self.zero + round(step) for step in steps.tolist())
        return Grid(self.scale, self.zero, low, high)


def grid_of(node: Any) -> Grid | None:
    """Returns the grid to which a node rounds, if it is a `round_to_grid` to at most 256 integers."""
    if not isinstance(node, Node) or aten_op(node) is not round_to_grid:
        return None
    _, scale, zero, low, high = arguments(node).values()
    # Integers outside int8, such as unsigned bytes, stand for the same values with another zero point.
    for shift in (0, 128, low + 128):
        grid = Grid(scale, zero - shift, low - shift, high - shift)
        if -128 <= grid.low <= grid.zero <= grid.high <= 127 and scale > _LEAST_SCALE:
            return grid
    return None
