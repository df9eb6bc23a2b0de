"""Tensors made from numbers. Dynamic ones are made at their bounds, and cut to size on each call."""

import torch

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import MAX_BUFFER_ELEMENTS, Constant, Operand
from ptekit.backends.vulkan.ops.movement import broadcast, take
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.sizes import Size, bound
from ptekit.exir_ext.verdict import require


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)
@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
def full(graph: Builder, *_: object) -> Operand:
    args = arguments(graph.node)
    value = args.get("fill_value", args.get("s", int("ones" in aten_op(graph.node).__name__)))
    require(isinstance(value, int | float), "its value must be a fixed number")
    return broadcast(graph, graph.cast(value, graph.dtype), graph.result)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(graph: Builder, *_: object) -> Operand:
    args = arguments(graph.node)
    start, step = args.get("start", 0), args.get("step", 1)
    require(
        isinstance(start, int) and isinstance(step, int), "its start and step must be fixed whole numbers"
    )
    return counting(graph, graph.result[0], start, step, graph.dtype)


def counting(
    graph: Builder, length: Size, start: int = 0, step: int = 1, dtype: torch.dtype = torch.int32
) -> Operand:
    require(bound(length) <= MAX_BUFFER_ELEMENTS, "its range is too long to store")
    numbers = Constant(start + step * torch.arange(bound(length)))
    return take(graph, graph.cast(numbers, dtype), 0, 0, length)


def as_tensor(graph: Builder, size: Size) -> Operand:
    """A size as an int32 tensor of one element."""
    if isinstance(size, int):
        return graph.cast(size, torch.int32)
    return take(graph, counting(graph, size, start=1), 0, -1, None)
