"""Layers with quantized weights, and the fake quantization of activations."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.quantized import (
    CONVOLUTION_INT8,
    CONVOLUTION_OF_INT8,
    LINEAR_INT4,
    LINEAR_INT8,
)
from ptekit.backends.vulkan.ops.adreno import adreno_int8_linear, adreno_linear
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.int8_tensors import Grid, grid_of, round_in_int8
from ptekit.backends.vulkan.ops.movement import pad, take, view
from ptekit.backends.vulkan.ops.quantized_weight import Piece, QuantizedWeight
from ptekit.backends.vulkan.ops.reduction import SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.verdict import Condition, Refusal

_FEW_LEVELS = Condition("its grid has more levels than a float can count")
# Floats near this are integers, so adding it rounds. A tie goes to even, which GLSL's `round` need not do.
_ROUNDER = 1.5 * 2**23


@lowers(round_to_grid, given=[_FEW_LEVELS])
def fake_quantize(
    builder: Builder, x: Operand, scale: float, zero: int, low: int, high: int, *, node: Node
) -> Operand:
    """Rounds by way of an int8 tensor if one can hold the values and fits the target, and else in floats."""
    _FEW_LEVELS.require(max(high - zero, zero - low) <= 2**22)
    builder.approximate("a value on the edge between two steps of its grid may take the other one")
    grid = grid_of(node)
    if grid and not builder.sensitivity.keeps_nans:
        with suppress(Refusal):
            return round_in_int8(builder, x, grid)
    steps = unary(builder, "aten.clamp.default", multiply(builder, x, 1 / scale), low - zero, high - zero)
    return multiply(builder, subtract(builder, add(builder, steps, _ROUNDER), _ROUNDER), scale)


def has_linear_kernel(weight: QuantizedWeight) -> bool:
    """Says whether a linear kernel takes this integer weight's groups."""
    if weight.bits == 4:
        return weight.padded_width // weight.groups % 4 == 0
    return weight.groups == 1


def integer_linear(
    builder: Builder, rows: Operand, piece: Piece, scales: Weight, bias: Weight | None
) -> Operand:
    """Multiplies rows by one piece of a weight for which `has_linear_kernel` holds.

    The result includes the piece's padding.
    """
    weight = piece.whole
    rows = pad(builder, rows, [0, weight.padded_width - weight.width])
    group = weight.padded_width // weight.groups
    has_adreno_fault = Quirk.UNSTEADY_PRODUCTS in builder.target.quirks
    if weight.bits == 4:
        if builder.options.force_fp16:
            builder.approximate("in float16 its sums are float16 too: off by 2e-2 over 4,096 terms")
        result: Operand = builder.call(LINEAR_INT4, rows, piece.values, piece.by_group(scales), group, bias)
    else:
        args = (rows, piece.values, Weight.derive(torch.flatten, piece.of(scales)), bias)
        result = adreno_int8_linear(builder, *args) if has_adreno_fault else builder.call(LINEAR_INT8, *args)
    if not weight.zeros:
        return result
    builder.notes.append("no kernel takes zero points, so a second, small matmul in floats makes up for them")
    sums = reduce(builder, SUM, view(builder, rows, (rows.shape[0], weight.groups, group)), [-1])
    offsets = piece.of(Weight.derive(torch.mul, weight.zeros, scales))
    terms = (view(builder, sums, sums.shape[:2]), offsets, None)
    correction = adreno_linear(builder, *terms) if has_adreno_fault else builder.call(LINEAR, *terms)
    return subtract(builder, result, correction)


def convolve_with_integers(
    builder: Builder,
    x: Operand,
    weight: Weight,
    scales: Weight,
    bias: Weight | None,
    grid: Grid | None,
    *settings: object,
) -> Operand:
    """Calls an int8 convolution. `settings` are the stride, the padding, the dilation and the groups."""
    outputs = weight.shape[0]

    def padded(values: torch.Tensor) -> torch.Tensor:
        return F.pad(values, (0, -outputs % 4))

    def as_rows(values: torch.Tensor) -> torch.Tensor:
        rows = values.movedim(1, 3).flatten(1)
        return F.pad(rows, (0, -rows.shape[1] % 4, 0, -outputs % 4))

    rows = Weight.derive(as_rows, weight)
    common_args = (
        Weight.derive(padded, scales),
        bias and Weight.derive(padded, bias),
        [*weight.shape[2:]],
        *settings,
    )
    if grid:
        row_sums = Weight.derive(lambda values: values.sum(1, dtype=torch.int32), rows)
        result = builder.call(CONVOLUTION_OF_INT8, x, grid.scale, grid.zero, rows, row_sums, *common_args)
    else:
        result = builder.call(CONVOLUTION_INT8, x, rows, *common_args)
    return take(builder, result, 1, 0, outputs)
