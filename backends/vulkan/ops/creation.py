"""Tensors made from numbers. Dynamic ones are made at their bounds, and cut to size on each call."""

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import broadcast, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, Size, bound
from ptekit.exir_ext.verdict import Condition

_FIXED_VALUE = Condition("its value must be a fixed number")
_WHOLE_STEPS = Condition("its start and step must be fixed whole numbers")
SHORT_RANGE = Condition("its range is too long to store")


@lowers(
    aten.full.default,
    aten.full_like.default,
    aten.new_full.default,
    aten.scalar_tensor.default,
    given=[_FIXED_VALUE],
)
def full(graph: Builder, *_: object, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    args = arguments(node)
    value = args["fill_value"] if "fill_value" in args else args["s"]
    _FIXED_VALUE.require(isinstance(value, int | float))
    return broadcast(graph, graph.cast(value, dtype), shape)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(graph: Builder, *_: object, dtype: torch.dtype, shape: Shape) -> Operand:
    return broadcast(graph, graph.cast(1, dtype), shape)


@lowers(
    aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_permuted.default
)
@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
def zeros(graph: Builder, *_: object, dtype: torch.dtype, shape: Shape) -> Operand:
    return broadcast(graph, graph.cast(0, dtype), shape)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step, given=[_WHOLE_STEPS, SHORT_RANGE])
def arange(graph: Builder, *_: object, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    args = arguments(node)
    start, step = args.get("start", 0), args.get("step", 1)
    _WHOLE_STEPS.require(isinstance(start, int) and isinstance(step, int))
    return counting(graph, shape[0], start, step, dtype)


def counting(
    graph: Builder, length: Size, start: int = 0, step: int = 1, dtype: torch.dtype = torch.int32
) -> Operand:
    SHORT_RANGE.require(bound(length) <= graph.target.buffer_elements)
    numbers = Weight.of(start + step * torch.arange(bound(length)))
    return take(graph, graph.cast(numbers, dtype), 0, 0, length)


def as_tensor(graph: Builder, size: Size) -> Operand:
    """A size as an int32 tensor of one element."""
    if isinstance(size, int):
        return graph.cast(size, torch.int32)
    return take(graph, counting(graph, size, start=1), 0, -1, None)


def size_as_number(graph: Builder, size: Dynamic) -> Operand:
    """A term of arithmetic, which must not be negative. Unlike `as_tensor`, it is right for 0."""
    return view(graph, take(graph, counting(graph, size.bound + 1), 0, size, graph.worked_out(size + 1)), ())
