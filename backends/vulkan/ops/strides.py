"""Operators that read or write a tensor's storage by strides."""

import math
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.assignment import index_copy
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten, first_input
from ptekit.exir_ext.graph.sizes import Shape, Size, product
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.verdict import Condition

_WHOLE_STORAGE = Condition("its input must be contiguous, and hold all that the strides reach")
_FIXED_STRIDES = Condition("its sizes and strides must be fixed, unless they amount to a view")
_CONDITIONS = (_WHOLE_STORAGE, _FIXED_STRIDES, SHORT_RANGE)


@lowers(aten.as_strided.default, given=_CONDITIONS)
def as_strided(
    builder: Builder,
    x: Operand,
    _: object,
    strides: list[Size],
    offset: int | None,
    *,
    node: Node,
    shape: Shape,
) -> Operand:
    _require_own_storage(node)
    has_contiguous_strides = all(
        stride == product(shape[axis + 1 :]) or shape[axis] == 1 for axis, stride in enumerate(strides)
    )
    if has_contiguous_strides and product(x.shape) == product(shape) and not offset:
        return view(builder, x, shape)
    positions = _positions(builder, x, [*shape], strides, offset)
    return view(builder, index_select(builder, view(builder, x, (product(x.shape),)), 0, positions), shape)


@lowers(aten.as_strided_scatter.default, given=_CONDITIONS)
def as_strided_scatter(
    builder: Builder,
    x: Operand,
    values: Operand,
    sizes: list[Size],
    strides: list[Size],
    offset: int | None,
    *,
    node: Node,
) -> Operand:
    _require_own_storage(node)
    positions = _positions(builder, x, sizes, strides, offset)
    return view(
        builder, index_copy(builder, view(builder, x, (product(x.shape),)), 0, positions, values), x.shape
    )


def _require_own_storage(node: Node) -> None:
    source = first_input(node).meta["val"]
    _WHOLE_STORAGE.require(is_contiguous(source) and source.storage_offset() == 0)


def _positions(builder: Builder, x: Operand, sizes: list[Any], strides: list[Any], offset: Any) -> Weight:
    """Returns the position in the storage of each element of a strided view, in order."""
    offset = offset or 0
    _FIXED_STRIDES.require(x.is_static and all(isinstance(n, int) for n in (*sizes, *strides, offset)))
    SHORT_RANGE.require(math.prod(sizes) <= builder.target.buffer_elements)
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    _WHOLE_STORAGE.require(last < math.prod(x.bounds))
    return Weight.of(torch.arange(last + 1).int().as_strided(sizes, strides, offset).flatten().contiguous())
