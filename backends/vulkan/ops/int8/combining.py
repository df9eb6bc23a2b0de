"""Sums, maxima and concatenations of int8 tensors. The runtime has an int8 kernel only for the first."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import int8
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.convolution import (
    Filter,
)
from ptekit.backends.vulkan.ops.int8.layers import call_convolution, convolve
from ptekit.backends.vulkan.ops.int8_tensors import (
    Grid,
    call_whole,
    int8_behind,
    quantize,
    rectify,
)
from ptekit.exir_ext.verdict import require

# A GPU multiplies this many pairs of bytes in the time of one pair of floats.
PRODUCTS_PER_WORD = 4
# With this grid a shader counts from the lowest byte, so saturating is a ReLU and padding is never largest.
_UNSIGNED = Grid(scale=1.0, lowest=0, highest=255)
# These write a and b - a. The two are neighbours, and each is the sum of its terms.
_LARGER_OF_A_PAIR = torch.tensor([[[1, 0], [1, 0]], [[-1, 1], [-1, 1]]], dtype=torch.int8)
# Here b is only the first term of the next pair, which is that pair's first element.
_LARGER_WITH_THE_NEXT = torch.tensor([[[1, 0], [1, 0]], [[-1, 1], [-1, 0]]], dtype=torch.int8)
_SUM_OF_TERMS = torch.tensor([[[1], [1]]], dtype=torch.int8)
# Dequantizing, concatenating and quantizing move this many bytes for each element.
_BYTES_TO_JOIN_IN_FLOATS = 18


def add(
    builder: Builder, left: Any, right: Any, alpha: float, *, inputs: Sequence[Grid], grid: Grid
) -> Tensor:
    require(
        len(inputs) == 2 and left.shape == right.shape and alpha == 1, "it is no plain sum of two tensors"
    )
    left_grid, right_grid = inputs
    shape = (int8_behind(builder, left, left_grid) or left).shape
    left = quantize(builder, left, left_grid, shape)
    right = quantize(builder, right, right_grid, shape)
    return _sum(builder, left, right, left_grid, right_grid, grid)


def _sum(
    builder: Builder, left: Tensor, right: Tensor, left_grid: Grid, right_grid: Grid, grid: Grid
) -> Tensor:
    grids = (number for each in (left_grid, right_grid, grid) for number in (each.scale, each.zero))
    total = call_whole(builder, int8.ADD, left, right, *grids, 1.0)
    return rectify(builder, total, grid.scale, grid.zero, grid) if grid.needs_relu else total


def max_pool(
    builder: Builder,
    x: Operand,
    taps: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    *,
    inputs: Sequence[Grid],
    grid: Grid,
) -> Tensor:
    """Lowers a max pool that halves an image, by small grouped convolutions that are exact.

    They rest on max(a, b) = a + relu(b - a). Each writes both terms, and the next adds them up as it reads.
    """
    taps, stride, padding = ((values * 2)[:2] for values in (list(taps), list(stride or taps), list(padding)))
    require(stride == [2, 2] and {*taps} <= {2, 3} and {*dilation} == {1}, "it is cheaper in floats")
    require(not (ceil_mode and any(padding)), "its last window may start in the padding")
    require(x.rank == 4 and x.bounds[1] % 4 == 0, "its channels are not whole words")
    (x_grid,) = inputs
    terms = quantize(builder, x, x_grid, x.shape)
    for axis in (0, 1):
        # Padding is the same on both sides. So more of it at the end takes taps of zero at the start.
        extra = taps[axis] - 2 + ceil_mode
        pairs = F.pad(_LARGER_OF_A_PAIR[:, : 1 + axis], (extra, 0))
        steps = [_of_terms(pairs, x, axis, stride=2, padding=padding[axis] + extra)]
        if taps[axis] == 3:
            steps.append(_of_terms(_LARGER_WITH_THE_NEXT, x, axis))
        for conv in steps:
            terms = call_convolution(builder, int8.DIRECT_CONVOLUTION, terms, conv, _UNSIGNED, _UNSIGNED)
    lowest_byte = torch.full(x.bounds[1:2], (-128 - x_grid.zero) * x_grid.scale)
    total = replace(_of_terms(_SUM_OF_TERMS, x, axis=0), bias=Weight.of(lowest_byte))
    terms_grid = replace(_UNSIGNED, scale=x_grid.scale)
    return call_convolution(builder, int8.DIRECT_CONVOLUTION, terms, total, terms_grid, grid)


def _of_terms(coefficients: torch.Tensor, x: Operand, axis: int, stride: int = 1, padding: int = 0) -> Filter:
    """Returns a convolution of each of `x`'s channels along a spatial axis.

    The coefficients are by term written, term read and tap. Each term of a group is a word of four channels.
    """
    groups = x.bounds[1] // 4
    per_group = torch.kron(coefficients.unsqueeze(3 - axis), torch.eye(4, dtype=torch.int8).view(4, 4, 1, 1))
    return replace(
        _exact_filter(per_group.repeat(groups, 1, 1, 1)),
        stride=[stride, 1] if axis == 0 else [1, stride],
        padding=[padding, 0] if axis == 0 else [0, padding],
        groups=groups,
    )


def concatenate(
    builder: Builder, parts: list[Operand], axis: int, *, inputs: Sequence[Grid], grid: Grid
) -> Tensor:
    """Joins images by channel.

    A pointwise convolution puts each part among channels of zeros, and those results are added up.
    """
    require(all(part.rank == 4 for part in parts) and axis % 4 == 1, "only channels are joined in int8")
    require(all(isinstance(part.shape[1], int) for part in parts), "its channels are not fixed")
    widths = [part.bounds[1] for part in parts]
    arithmetic = sum(widths) / (PRODUCTS_PER_WORD * builder.target.operations_per_byte)
    # Each part is read once and written at full width, and each sum reads two such tensors and writes one.
    moved = 1 + len(parts) + 3 * (len(parts) - 1)
    require(moved + arithmetic < _BYTES_TO_JOIN_IN_FLOATS, "it is cheaper in floats")
    placements = torch.eye(sum(widths), dtype=torch.int8)[..., None, None].split(widths, dim=1)
    placed = [
        convolve(builder, quantize(builder, part, x_grid, part.shape), _exact_filter(placement), x_grid, grid)
        for part, x_grid, placement in zip(parts, inputs, placements, strict=True)
    ]
    return reduce(lambda left, right: _sum(builder, left, right, grid, grid, grid), placed)


def _exact_filter(weight: torch.Tensor) -> Filter:
    """Returns a convolution whose weight is these very integers."""
    return Filter(
        weight=Weight.of(weight),
        bias=None,
        stride=[1, 1],
        padding=[0, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        scales=Weight.of(torch.ones(len(weight))),
    )
