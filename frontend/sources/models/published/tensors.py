"""A checkpoint's quantized tensor, in a form that all formats share."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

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
        floats = self.floats if grid.order is None else self.floats[:, grid.order]
        groups = F.pad(floats, (0, -floats.shape[1] % grid.group)).unflatten(1, (-1, grid.group))
        steps = (groups / grid.scales[..., None]).nan_to_num_(0, 0, 0)
        half = 2 ** (grid.bits - 1)
        integers = steps.add_(grid.zeros[..., None]).round_().clamp_(-half, half - 1).to(torch.int8)
        packed = Packed.of_integers(integers.flatten(1), grid.scales, grid.zeros)
        packed = replace(packed, shape=tuple(floats.shape))
        errors = (packed.decode() - floats).abs_().amax(1)
        return packed if (errors <= _FLOAT32_ROUNDING * floats.abs().amax(1)).all() else None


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
    floats = (integers - zeros[:, groups]).mul_(scales[:, groups]).contiguous()
    size = int((groups == 0).sum())
    in_turn = torch.arange(len(groups)) // size
    ascending, order = groups.sort(stable=True)
    if not ascending.equal(in_turn):
        return QuantizedTensor(scheme, floats)
    grid = Grid(bits, size, scales, zeros, order=None if groups.equal(in_turn) else order)
    return QuantizedTensor(scheme, floats, grid)
