"""Operators that rearrange elements. On the GPU each is a copy, so needless ones are left out."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.transforms.views import RESHAPES
from ptekit.exir_ext.verdict import Condition

_FIXED_STEP = Condition("its step must be a fixed number")
_WITHIN_AXIS = Condition("it may reach past a dynamic size")
_FIXED_INDEX = Condition("its index must be a fixed number")
_FIXED_SIZES = Condition("its sizes must be fixed numbers")

# PyTorch writes an open end as the largest int64.
_OPEN_END = 2**62


@lowers(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default)
@lowers(aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.lift_fresh.default, aten._to_copy.default)
def identity(builder: Builder, x: Operand, *_: object, dtype: torch.dtype) -> Operand:
    """Lowers copies, aliases and casts. The program is functional, so only a change of dtype needs a call."""
    return builder.cast(x, dtype)


def view(builder: Builder, x: Operand, shape: Shape) -> Operand:
    """Reshapes `x`, merging the view with one that produced `x`."""
    if source := builder.producer_args(x, VIEW):
        x = source["x"]
    if x.shape == shape:
        return x
    if isinstance(x, Weight):
        return builder.reshaped(x, tuple(map(bound, shape)))
    # The runtime infers one size for itself, which saves computing that size.
    unknown = [size for size in shape if not builder.knows(size)]
    inferable = unknown or [size for size in shape if not isinstance(size, int)]
    sizes = list(shape)
    if inferable:
        sizes[sizes.index(inferable[0])] = -1
    result = builder.call(VIEW, x, sizes)
    result.shape = shape
    builder.learn_sizes(result)
    return result


@lowers(*RESHAPES)
def reshape(builder: Builder, x: Operand, *_: object, shape: Shape) -> Operand:
    return view(builder, x, shape)


@lowers(aten.permute.default)
def permute(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    order = [axis % x.rank for axis in axes]
    if isinstance(x, Weight):
        return Weight.derive(lambda weight: weight.permute(order), x)
    if source := builder.producer_args(x, PERMUTE):
        x = source["x"]
        order = [source["axes"][axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        # Only axes of size 1 move, so this is a view, which can merge with the views around it.
        return view(builder, x, tuple(x.shape[axis] for axis in order))
    return builder.call(PERMUTE, x, order)


@lowers(aten.transpose.int, aten.t.default)
def transpose(builder: Builder, x: Operand, one: int = 0, other: int = -1) -> Operand:
    axes = list(range(x.rank))
    if axes:
        axes[one], axes[other] = axes[other], axes[one]
    return permute(builder, x, axes)


def take(builder: Builder, x: Operand, axis: int, start: Size, end: Size | None, step: int = 1) -> Operand:
    """Returns `x[start:end:step]` along an axis. The indices must be in range."""
    if (start, step) == (0, 1) and end in (None, x.shape[axis]):
        return x
    return builder.call(SLICE, x, axis % x.rank, start, end, step)


@lowers(aten.slice.Tensor, given=[_FIXED_STEP, _WITHIN_AXIS])
def slice_axis(
    builder: Builder, x: Operand, axis: int, start: Size | None, end: Size | None, step: int, *, shape: Shape
) -> Operand:
    start = start or 0
    length = x.shape[axis]
    _FIXED_STEP.require(isinstance(step, int))
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int | None):
        return take(builder, x, axis, *slice(start, end, step).indices(length))
    if isinstance(end, int) and end >= _OPEN_END:
        end = None
    result = take(builder, x, axis, start, end, step)
    # PyTorch's formula for the length is the plain one only where it has proved that nothing is clipped.
    _WITHIN_AXIS.require((start, end) == (0, None) or result.shape[axis] == shape[axis])
    return result


@lowers(aten.select.int, given=[_FIXED_INDEX])
def select(builder: Builder, x: Operand, axis: int, index: Size, *, shape: Shape) -> Operand:
    """Lowers to a slice, since the runtime's `select` rejects valid shapes."""
    _FIXED_INDEX.require(isinstance(index, int))
    if x.shape[axis] != 1:
        end = None if index == -1 else index + 1
        x = take(builder, x, axis, index, end)
    return view(builder, x, shape)


@lowers(aten.split_with_sizes.default, given=[_FIXED_SIZES])
def split(builder: Builder, x: Operand, sizes: list[Size], axis: int) -> list[Operand]:
    _FIXED_SIZES.require(all(isinstance(size, int) for size in sizes))
    return [
        take(builder, x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@lowers(aten.cat.default)
def cat(builder: Builder, parts: list[Operand], axis: int, *, dtype: torch.dtype, shape: Shape) -> Operand:
    parts = [builder.cast(part, dtype) for part in parts if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    if dtype == torch.bool:
        parts = [builder.cast(part, torch.int32) for part in parts]
    axis %= parts[0].rank
    if parts[0].rank > 4:
        parts = [
            view(builder, part, (product(part.shape[:axis]), product(part.shape[axis:]))) for part in parts
        ]
        axis = 1
    joined = builder.cast(builder.call("aten.cat.default", parts, axis), dtype)
    return joined if joined.rank == len(shape) else view(builder, joined, shape)


def broadcast(builder: Builder, x: Operand, shape: Shape) -> Operand:
    x = with_rank(builder, x, len(shape))
    if x.shape == shape:
        return x
    sizes = [new if old == 1 else -1 for old, new in zip(x.shape, shape, strict=True)]
    return builder.call("aten.expand_copy.default", x, sizes, False)


def with_rank(builder: Builder, x: Operand, rank: int) -> Operand:
    """Adds leading axes of size 1, up to this rank."""
    return view(builder, x, (1,) * (rank - x.rank) + x.shape)


@lowers(aten.expand.default)
def expand(builder: Builder, x: Operand, *_: object, shape: Shape) -> Operand:
    return broadcast(builder, x, shape)


@lowers(aten.repeat.default)
def repeat(builder: Builder, x: Operand, counts: list[Size]) -> Operand:
    x = with_rank(builder, x, len(counts))
    for axis, count in enumerate(counts):
        before = x.shape[:axis]
        size = x.shape[axis]
        after = x.shape[axis + 1 :]
        if size == 1:
            x = broadcast(builder, x, (*before, count, *after))
        elif count != 1:
            rows = view(builder, x, (product(before), 1, size * product(after)))
            copies = broadcast(builder, rows, (rows.shape[0], count, rows.shape[2]))
            x = view(builder, copies, (*before, count * size, *after))
    return x


def pad(builder: Builder, x: Operand, amounts: list[int], value: float = 0) -> Operand:
    return builder.call("aten.constant_pad_nd.default", x, amounts, value) if any(amounts) else x
