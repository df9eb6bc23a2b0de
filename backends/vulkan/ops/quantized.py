"""Layers whose weights are integers, and activations that are rounded to a grid."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.quantized import (
    CONVOLUTION_INT8,
    CONVOLUTION_OF_INT8,
    LINEAR_INT4,
    LINEAR_INT8,
)
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.encoded import Encoded, Piece
from ptekit.backends.vulkan.ops.movement import pad, take, view
from ptekit.backends.vulkan.ops.reduction import SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.steady import steady_int8_linear, steady_linear
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.verdict import Condition

_FEW_LEVELS = Condition("its grid has more levels than a float can count")
# Floats near this are whole, so adding it rounds: to the even one in a tie, as GLSL's `round` need not.
_ROUNDER = 1.5 * 2**23

# The step and the zero point of int8.
Grid = tuple[float, int]


@lowers(round_to_grid, given=[_FEW_LEVELS])
def on_grid(graph: Builder, x: Operand, scale: float, zero: int, low: int, high: int) -> Operand:
    _FEW_LEVELS.require(max(high - zero, zero - low) <= 2**22)
    graph.approximate("a value on the edge between two steps of its grid may take the other one")
    steps = unary(graph, "aten.clamp.default", multiply(graph, x, 1 / scale), low - zero, high - zero)
    return multiply(graph, subtract(graph, add(graph, steps, _ROUNDER), _ROUNDER), scale)


def grid_of(node: Node) -> Grid | None:
    """If its values are known to be int8 ones."""
    if aten_op(node) is not round_to_grid:
        return None
    _, scale, zero, low, high = arguments(node).values()
    return (scale, zero - low - 128) if high - low < 256 and low <= zero <= high else None


def has_linear_kernel(weight: Encoded) -> bool:
    if weight.bits == 4:
        return weight.padded_width // weight.groups % 4 == 0
    return weight.groups == 1


def times_integers(
    graph: Builder, rows: Operand, piece: Piece, scales: Weight, bias: Weight | None
) -> Operand:
    """For a weight of which `has_linear_kernel` holds. The result has the piece's padding."""
    weight = piece.whole
    rows, group = (
        pad(graph, rows, [0, weight.padded_width - weight.width]),
        weight.padded_width // weight.groups,
    )
    is_unsteady = Quirk.UNSTEADY_PRODUCTS in graph.target.quirks
    if weight.bits == 4:
        if graph.options.force_fp16:
            graph.approximate("in float16 its sums are float16 too: off by 2e-2 over 4,096 terms")
        result: Operand = graph.call(LINEAR_INT4, rows, piece.values, piece.by_group(scales), group, bias)
    else:
        args = (rows, piece.values, Weight.derive(torch.flatten, piece.of(scales)), bias)
        result = steady_int8_linear(graph, *args) if is_unsteady else graph.call(LINEAR_INT8, *args)
    if not weight.zeros:
        return result
    graph.notes.append("no kernel takes zero points, so a second, small product in floats makes up for them")
    sums = reduce(graph, SUM, view(graph, rows, (rows.shape[0], weight.groups, group)), [-1])
    offsets = piece.of(Weight.derive(torch.mul, weight.zeros, scales))
    terms = (view(graph, sums, sums.shape[:2]), offsets, None)
    return subtract(
        graph, result, steady_linear(graph, *terms) if is_unsteady else graph.call(LINEAR, *terms)
    )


def convolve_with_integers(
    graph: Builder,
    x: Operand,
    weight: Weight,
    scales: Weight,
    bias: Weight | None,
    grid: Grid | None,
    *settings: object,
) -> Operand:
    """`settings` are the stride, the padding, the dilation and the groups."""
    outputs = weight.shape[0]

    def padded(values: torch.Tensor) -> torch.Tensor:
        return F.pad(values, (0, -outputs % 4))

    def as_rows(values: torch.Tensor) -> torch.Tensor:
        rows = values.movedim(1, 3).flatten(1)
        return F.pad(rows, (0, -rows.shape[1] % 4, 0, -outputs % 4))

    rows = Weight.derive(as_rows, weight)
    rest = (
        Weight.derive(padded, scales),
        bias and Weight.derive(padded, bias),
        [*weight.shape[2:]],
        *settings,
    )
    if grid:
        sums = Weight.derive(lambda values: values.sum(1, dtype=torch.int32), rows)
        result = graph.call(CONVOLUTION_OF_INT8, x, *grid, rows, sums, *rest)
    else:
        result = graph.call(CONVOLUTION_INT8, x, rows, *rest)
    return take(graph, result, 1, 0, outputs)
