"""Padding and rolling, by amounts that may be computed from dynamic sizes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.arithmetic import maximum, minimum
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE, iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import broadcast, cat, pad, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product, upper_bound_from_zero
from ptekit.exir_ext.verdict import Condition, Refusal

_BOUNDED_AMOUNTS = Condition("its amounts must have an upper bound")
_FIXED_VALUE = Condition("its value must be a fixed number")

_REFLECTIONS = (aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
_REPLICATIONS = (
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
)


def _padded_axes(x: Operand, amounts: list[Size]) -> Iterator[tuple[int, Size, Size]]:
    """Yields each axis that is padded, with its amounts. They come in pairs, starting with the last axis."""
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if (before, after) != (0, 0):
            yield x.rank - 1 - number, before, after


@lowers(aten.constant_pad_nd.default, given=[_BOUNDED_AMOUNTS, _FIXED_VALUE])
def pad_with_constant(
    builder: Builder, x: Operand, amounts: list[Any], value: float, *, node: Node, dtype: torch.dtype
) -> Operand:
    """Pads by the most that a dynamic amount can be, and cuts off the excess. No kernel takes one."""
    _FIXED_VALUE.require(isinstance(value, int | float))
    if all(isinstance(amount, int) for amount in amounts):
        return pad(builder, x, amounts, value)
    margins = list(map(_largest_amount, arguments(node)["pad"]))
    filler = builder.cast(value, dtype)
    for axis, before, after in _padded_axes(x, amounts):
        first = 2 * (x.rank - 1 - axis)
        front, back = margins[first : first + 2]
        length = x.shape[axis]

        def margin(width: int, axis: int = axis, x: Operand = x) -> list[Operand]:
            return [broadcast(builder, filler, _resized(x, axis, width))] if width else []

        parts = [*margin(front), x, *margin(back)]
        widest = cat(builder, parts, axis, dtype=dtype, shape=_resized(x, axis, front + length + back))
        start = builder.materialize_size(front - before)
        end = builder.materialize_size(front + length + after)
        x = take(builder, widest, axis, start, end)
    return x


def _largest_amount(amount: int | Node) -> int:
    """Returns the most that an amount adds. A negative one crops, and adds nothing."""
    largest = upper_bound_from_zero(amount if isinstance(amount, int) else amount.meta["val"])
    if largest is None:
        raise Refusal(_BOUNDED_AMOUNTS.reason)
    return max(largest, 0)


def _resized(x: Operand, axis: int, size: Size) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


@lowers(*_REFLECTIONS, *_REPLICATIONS, given=[SHORT_RANGE])
def pad_from_edges(
    builder: Builder, x: Operand, amounts: list[Size], *, op: OpOverload, shape: Shape
) -> Operand:
    """Gathers along each axis. A position outside the input reads its mirror image, or the nearest edge."""
    for axis, before, after in _padded_axes(x, amounts):
        length = x.shape[axis]
        if isinstance(before + after + length, int) and isinstance(before, int) and isinstance(length, int):
            fixed = torch.arange(-before, bound(shape[axis]) - before, dtype=torch.int32)
            nearest = fixed.clamp(0, length - 1)
            sources: Operand = Weight.of(2 * nearest - fixed if op in _REFLECTIONS else nearest)
        else:
            positions = Formula(builder, iota(builder, builder.materialize_size(before + length + after)))
            positions = positions - before if before else positions
            last = Formula.of(builder, length, torch.int32) - 1
            inside = maximum(builder, minimum(builder, positions.value, last.value), 0)
            sources = (Formula(builder, inside) * 2 - positions).value if op in _REFLECTIONS else inside
        x = index_select(builder, x, axis, sources)
    return x


@lowers(aten.roll.default, given=[SHORT_RANGE])
def roll(builder: Builder, x: Operand, shifts: list[Size], axes: list[int]) -> Operand:
    if not axes or not x.rank:
        flat = view(builder, x, (product(x.shape),))
        return view(builder, roll(builder, flat, shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        length = builder.materialize_size(x.shape[axis])
        if isinstance(length, int) and isinstance(shift, int):
            if shift % length:
                x = index_select(builder, x, axis, Weight.of(torch.arange(length).int().roll(shift)))
        elif shift != 0:
            # The indices are a window of two copies of the positions, one after the other.
            positions = iota(builder, length)
            twice = cat(builder, [positions, positions], 0, dtype=torch.int32, shape=(2 * length,))
            start = builder.materialize_size(length - (shift - shift // length * length))
            window = take(builder, twice, 0, start, builder.materialize_size(start + length))
            x = index_select(builder, x, axis, window)
    return x
