"""Factory operators. A dynamic tensor is stored at its upper bound, and sliced to size on each run."""

from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import broadcast, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, Size, bound
from ptekit.exir_ext.verdict import Condition

_ADD = "aten.add.Tensor"
_FIXED_VALUE = Condition("its value must be a fixed number or a size")
_INTEGER_STEPS = Condition("its start must be an integer, and its step a fixed one")
SHORT_RANGE = Condition("its range is too long to store")

# A computed size becomes a tensor digit by digit. Three digits in this base hold any int32.
_BASE = 2**11


@lowers(
    aten.full.default,
    aten.full_like.default,
    aten.new_full.default,
    aten.scalar_tensor.default,
    given=[_FIXED_VALUE],
)
def full(builder: Builder, *args: Any, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    by_name = dict(zip(arguments(node), args, strict=True))
    value = by_name["fill_value"] if "fill_value" in by_name else by_name["s"]
    if isinstance(value, Dynamic):
        value = size_as_number(builder, value)
    else:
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
def arange(builder: Builder, *args: Any, node: Node, dtype: torch.dtype, shape: Shape) -> Operand:
    by_name = dict(zip(arguments(node), args, strict=True))
    start = by_name.get("start", 0)
    step = by_name.get("step", 1)
    _INTEGER_STEPS.require(isinstance(start, int | Dynamic) and isinstance(step, int))
    if isinstance(start, int):
        return iota(builder, shape[0], start, step, dtype)
    first = builder.cast(size_as_number(builder, start), dtype)
    return builder.call(_ADD, iota(builder, shape[0], 0, step, dtype), first, 1)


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
    """Returns a size as a tensor of rank 0. Unlike `as_tensor`, it is also right for a size of 0.

    No kernel makes a tensor of a size, so the size is looked up in a table. One that came from arithmetic may
    be negative or far above its `bound`, so each of its digits is looked up.
    """
    if size.formula.is_Symbol:
        return view(builder, _element(builder, iota(builder, size.bound + 1), size), ())
    upper_digits = size // _BASE
    low, middle, high = builder.shared(
        size_as_number,
        lambda: (
            iota(builder, _BASE),
            iota(builder, _BASE, step=_BASE),
            iota(builder, 2**32 // _BASE**2, start=-(2**31), step=_BASE**2),
        ),
    )
    total = _element(builder, high, upper_digits // _BASE + 2**31 // _BASE**2)
    for table, number in ((middle, upper_digits), (low, size)):
        total = builder.call(_ADD, total, _element(builder, table, number - number // _BASE * _BASE), 1)
    return view(builder, total, ())


def _element(builder: Builder, table: Operand, index: Size) -> Operand:
    return take(builder, table, 0, builder.materialize_size(index), builder.materialize_size(index + 1))
