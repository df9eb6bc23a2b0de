"""Lowers the calls that read and write int8 activations.

These rules are tried before those in `RULES`. If one refuses, the call is computed in floats, which gives the
same values. Each takes the operator's arguments, the `inputs`' grids and the result's `grid`, and returns an
int8 tensor with the result's elements.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.backends.vulkan.ir import Operand, Tensor
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.int8 import combining, layers
from ptekit.backends.vulkan.ops.int8_batches import image_of, images_behind, is_small_batch, join_images
from ptekit.backends.vulkan.ops.int8_tensors import (
    Grid,
    dequantize,
    grid_of,
)
from ptekit.backends.vulkan.ops.movement import view
from ptekit.exir_ext.encodings.int8_costs import activations_of
from ptekit.exir_ext.encodings.layers import FORWARD_CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, layer_of
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.rules import RuleTable
from ptekit.exir_ext.verdict import Refusal, require

_RULES = RuleTable(no_rule="no int8 kernel computes it")
_RULES.lowers(*FORWARD_CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)(layers.convolution)
_RULES.lowers(aten.linear.default)(layers.linear)
_RULES.lowers(aten.add.Tensor)(combining.add)
_RULES.lowers(aten.max_pool2d.default)(combining.max_pool)
_RULES.lowers(aten.cat.default)(combining.concatenate)


def lower_in_int8(builder: Builder, node: Node, args: Sequence[Any], shape: Shape) -> Operand | None:
    """Lowers a call between roundings with int8 kernels. Returns None if it is no such call, or none fits."""
    if aten_op(node) not in _RULES or len(node.users) != 1 or builder.sensitivity.keeps_nans:
        return None
    sources = activations_of(node)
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
    require(aten_op(node) in _RULES, _RULES.no_rule)
    require(grid.is_full or grid.needs_relu, "no shader saturates where its result's grid ends")
    if _goes_image_by_image(builder, node, args, shape):
        images = []
        for index in range(bound(shape[0])):
            image_args = tree_map_only(Tensor, partial(image_of, builder, index), args)
            images.append(lower_with_grids(builder, node, image_args, (1, *shape[1:]), inputs, grid))
        return join_images(builder, images)
    result = _RULES.lower(node, builder, *args, inputs=inputs, grid=grid)
    if result.bounds == tuple(map(bound, shape)):
        # Later calls know a dynamic size by PyTorch's formula.
        result.shape = shape
    return view(builder, dequantize(builder, result, grid), shape)


def _goes_image_by_image(builder: Builder, node: Node, args: Sequence[Any], shape: Shape) -> bool:
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    are_batches = is_small_batch(shape) and all(x.rank == 4 and x.shape[0] == shape[0] for x in tensors)
    if aten_op(node) is aten.add.Tensor:
        # Its kernel takes a batch too.
        return are_batches and any(images_behind(builder, x) for x in tensors)
    return are_batches and aten_op(node) is not aten.linear.default
