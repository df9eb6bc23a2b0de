"""Factory operators. A dynamic tensor is stored at its upper bound, and sliced to size on each run."""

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
_INTEGER_STEPS = Condition("its start and step must be fixed integers")
SHORT_RANGE = Condition("its range is too long to store")


@lowers(
    aten.full.default,
    aten.full_like.default,
    aten.new_full.default,
    aten.scalar_tensor.default,
    given=[_FIXED_VALUE],
)
def full(builder: Builder, *_: object, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    args = arguments(node)
    value = args["fill_value"] if "fill_value" in args else args["s"]
    _FIXED_VALUE.require(isinstance(value, int | float))
    return broadcast(builder, builder.cast(value, dtype), shape)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(builder: Builder, *_: object, dtype: torch.dtype, shape: Shape) -> Operand:
    return broadcast(builder, builder.cast(1, dtype), shape)


@lowers(
    aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_permuted.default
)
@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
def zeros(builder: Builder, *_: object, dtype: torch.dtype, shape: Shape) -> Operand:
    return broadcast(builder, builder.cast(0, dtype), shape)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step, given=[_INTEGER_STEPS, SHORT_RANGE])
def arange(builder: Builder, *_: object, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    args = arguments(node)
    start = args.get("start", 0)
    step = args.get("step", 1)
    _INTEGER_STEPS.require(isinstance(start, int) and isinstance(step, int))
    return iota(builder, shape[0], start, step, dtype)


def iota(
    builder: Builder, length: Size, start: int = 0, step: int = 1, dtype: torch.dtype = torch.int32
) -> Operand:
    """Returns the `length` numbers `start`, `start + step` and so on."""
    SHORT_RANGE.require(bound(length) <= builder.target.buffer_elements)
    numbers = Weight.of(start + step * torch.arange(bound(length)))
    return take(builder, builder.cast(numbers, dtype), 0, 0, length)


def as_tensor(builder: Builder, size: Size) -> Operand:
    """Returns a size as an int32 tensor of one element."""
    if isinstance(size, int):
        return builder.cast(size, torch.int32)
    return take(builder, iota(builder, size, start=1), 0, -1, None)


def size_as_number(builder: Builder, size: Dynamic) -> Operand:
    """Returns a size, which must not be negative, as a tensor of rank 0.

    Unlike `as_tensor`, it is also right for a size of 0.
    """
    numbers = iota(builder, size.bound + 1)
    return view(builder, take(builder, numbers, 0, size, builder.materialize_size(size + 1)), ())
