"""Lowers the calls that read and write int8 activations.

These rules are tried before those in `RULES`. If one refuses, the call is computed in floats, which gives the
same values. Each takes the operator's arguments, the `inputs`' grids and the result's `grid`, and returns an
int8 tensor with the result's elements.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Tensor
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.int8 import combining, layers
from ptekit.backends.vulkan.ops.int8_tensors import (
    Grid,
    dequantize,
    grid_of,
)
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.rule import apply
from ptekit.exir_ext.encodings.layers import FORWARD_CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, layer_of
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import Refusal, require

_RULES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((*FORWARD_CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS), layers.convolution),
    aten.linear.default: layers.linear,
    aten.add.Tensor: combining.add,
    aten.max_pool2d.default: combining.max_pool,
    aten.cat.default: combining.concatenate,
}


def lower_in_int8(builder: Builder, node: Node, args: Sequence[Any], shape: Shape) -> Operand | None:
    """Lowers a call between roundings with int8 kernels. Returns None if it is no such call, or none fits."""
    if aten_op(node) not in _RULES or len(node.users) != 1 or builder.sensitivity.keeps_nans:
        return None
    sources = _activations_of(node)
    inputs = [grid for source in sources if (grid := grid_of(source))]
    grid = grid_of(*node.users)
    if not grid or not inputs or len(inputs) < len(sources):
        return None
    try:
        return lower_with_grids(builder, node, args, shape, inputs, grid)
    except Refusal as refusal:
        if layer_of(node):
            builder.notes.append(f"its int8 activations are computed in floats: {refusal}")
        return None


def lower_with_grids(
    builder: Builder, node: Node, args: Sequence[Any], shape: Shape, inputs: Sequence[Grid], grid: Grid
) -> Operand:
    """Lowers a call with int8 kernels, or raises a Refusal. The result is rounded to `grid`."""
    require(aten_op(node) in _RULES, "no int8 kernel computes it")
    require(grid.is_full or grid.needs_relu, "no shader saturates where its result's grid ends")
    result = apply(_RULES[aten_op(node)], builder, *args, node=node, inputs=inputs, grid=grid)
    if result.bounds == tuple(map(bound, shape)):
        # Later calls know a dynamic size by PyTorch's formula.
        result.shape = shape
    return view(builder, dequantize(builder, result, grid), shape)


def _activations_of(node: Node) -> list[Node]:
    """Returns the operands of a call that its int8 rule takes in int8, in order."""
    if aten_op(node) is aten.cat.default:
        return list(arguments(node)["tensors"])
    count = 2 if aten_op(node) is aten.add.Tensor else 1
    return [operand for operand in node.args[:count] if isinstance(operand, Node)]
