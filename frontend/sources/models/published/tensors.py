"""A checkpoint's quantized tensor, in a form that all formats share."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.encodings.packed import Packed

# A format that adds an offset after scaling rounds otherwise than one that subtracts a zero point before.
_FLOAT32_ROUNDING = 2**-20


@dataclass(frozen=True)
class Grid:
    """The values `(integer - zero) * scale` that a matrix may hold, for signed integers of `bits` bits."""

    bits: int
    # The number of columns that share a scale. A row's last group may be shorter.
    group: int
    # Both are float32, with a row for each of the matrix's rows and a column for each group.
    scales: torch.Tensor
    zeros: torch.Tensor
    # The columns in the order of their groups, if a group's columns are not neighbours.
    order: torch.Tensor | None = None


@dataclass(frozen=True)
class QuantizedTensor:
    # The format's name for the scheme, such as "Q4_0".
    scheme: str
    # The dequantized values, with a layer's outputs first.
    floats: torch.Tensor
    # A codebook or a float of few bits has none.
    grid: Grid | None = None

    def packed(self) -> Packed | None:
        """Returns the same values as integers, with the columns in the grid's order, if they are on it."""
        grid = self.grid
        if grid is None or self.floats.dim() != 2:
            return None
        count, width = self.floats.shape
        parts = chunks(count, width)
        integers = torch.empty(count, width + -width % grid.group, dtype=torch.int8)
        for rows in parts:
            integers[rows] = self._nearest_integers(grid, rows)
        packed = replace(Packed.of_integers(integers, grid.scales, grid.zeros), shape=(count, width))
        return packed if all(self._holds(packed, grid, rows) for rows in parts) else None

    def _in_order(self, grid: Grid, rows: slice) -> torch.Tensor:
        return self.floats[rows] if grid.order is None else self.floats[rows][:, grid.order]

    def _nearest_integers(self, grid: Grid, rows: slice) -> torch.Tensor:
        floats = self._in_order(grid, rows)
        groups = F.pad(floats, (0, -floats.shape[1] % grid.group)).unflatten(1, (-1, grid.group))
        steps = (groups / grid.scales[rows, :, None]).nan_to_num_(0, 0, 0)
        half = 2 ** (grid.bits - 1)
        return steps.add_(grid.zeros[rows, :, None]).round_().clamp_(-half, half - 1).flatten(1)

    def _holds(self, packed: Packed, grid: Grid, rows: slice) -> bool:
        floats = self._in_order(grid, rows)
        errors = (packed.rows(rows.start, rows.stop).decode() - floats).abs_().amax(1)
        return bool((errors <= _FLOAT32_ROUNDING * floats.abs().amax(1)).all())


def from_groups(
    scheme: str,
    bits: int,
    integers: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    groups: torch.Tensor,
) -> QuantizedTensor:
    """Dequantizes a matrix of signed integers. `groups` has the number of each column's group."""
    scales = scales.float()
    zeros = zeros.float()
    groups = groups.long()
    floats = torch.empty(integers.shape, dtype=torch.float32)
    for rows in chunks(*integers.shape):
        floats[rows].copy_(integers[rows]).sub_(zeros[rows].index_select(1, groups))
        floats[rows].mul_(scales[rows].index_select(1, groups))
    size = int((groups == 0).sum())
    in_turn = torch.arange(len(groups)) // size
    ascending, order = groups.sort(stable=True)
    if not ascending.equal(in_turn):
        return QuantizedTensor(scheme, floats)
    grid = Grid(bits, size, scales, zeros, order=None if groups.equal(in_turn) else order)
    return QuantizedTensor(scheme, floats, grid)
