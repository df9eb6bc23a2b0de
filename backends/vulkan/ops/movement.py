"""Operators that rearrange elements. On the GPU each is a copy, so needless ones are left out."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten, first_input
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.transforms.views import RESHAPES
from ptekit.exir_ext.verdict import Condition

_ONLY_A_VIEW = Condition("only strides that amount to a view are lowered")
_FIXED_STEP = Condition("its step must be a fixed number")
_WITHIN_AXIS = Condition("it may reach past a dynamic size")
_FIXED_INDEX = Condition("its index must be a fixed number")
_FIXED_SIZES = Condition("its sizes must be fixed numbers")

# PyTorch writes an open end as the largest int64.
_OPEN_END = 2**62


@lowers(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default)
@lowers(aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.lift_fresh.default, aten._to_copy.default)
def identity(graph: Builder, x: Operand, *_: object, dtype: torch.dtype) -> Operand:
    """The program is functional, so only a change of dtype is work."""
    return graph.cast(x, dtype)


def view(graph: Builder, x: Operand, shape: Shape) -> Operand:
    if source := graph.source(x, VIEW):
        x = source["x"]
    if x.shape == shape:
        return x
    if isinstance(x, Weight):
        return graph.reshaped(x, tuple(map(bound, shape)))
    # The runtime works out one size for itself, which saves looking it up.
    unknown = [size for size in shape if not graph.knows(size)]
    left_out = unknown or [size for size in shape if not isinstance(size, int)]
    sizes = list(shape)
    if left_out:
        sizes[sizes.index(left_out[0])] = -1
    result = graph.call(VIEW, x, sizes)
    result.shape = shape
    graph.learn_sizes(result)
    return result


@lowers(*RESHAPES)
def reshape(graph: Builder, x: Operand, *_: object, shape: Shape) -> Operand:
    return view(graph, x, shape)


@lowers(aten.as_strided.default, given=[_ONLY_A_VIEW])
def as_strided(
    graph: Builder,
    x: Operand,
    _: object,
    strides: list[Size],
    offset: int | None,
    *,
    node: Node,
    shape: Shape,
) -> Operand:
    source = first_input(node).meta["val"]
    steps = (stride == product(shape[axis + 1 :]) or shape[axis] == 1 for axis, stride in enumerate(strides))
    in_order = is_contiguous(source) and all(steps) and product(x.shape) == product(shape)
    _ONLY_A_VIEW.require(in_order and not offset and source.storage_offset() == 0)
    return view(graph, x, shape)


@lowers(aten.permute.default)
def permute(graph: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    order = [axis % x.rank for axis in axes]
    if isinstance(x, Weight):
        return Weight.derive(lambda weight: weight.permute(order), x)
    if source := graph.source(x, PERMUTE):
        x, order = source["x"], [source["axes"][axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        # Only axes of size 1 move, and a view merges with those around it.
        return view(graph, x, tuple(x.shape[axis] for axis in order))
    return graph.call(PERMUTE, x, order)


@lowers(aten.transpose.int, aten.t.default)
def transpose(graph: Builder, x: Operand, one: int = 0, other: int = -1) -> Operand:
    axes = list(range(x.rank))
    if axes:
        axes[one], axes[other] = axes[other], axes[one]
    return permute(graph, x, axes)


def take(graph: Builder, x: Operand, axis: int, start: Size, end: Size | None, step: int = 1) -> Operand:
    """`x[start:end:step]` along an axis, for indices that are in range."""
    if (start, step) == (0, 1) and end in (None, x.shape[axis]):
        return x
    return graph.call(SLICE, x, axis % x.rank, start, end, step)


@lowers(aten.slice.Tensor, given=[_FIXED_STEP, _WITHIN_AXIS])
def slice_axis(
    graph: Builder, x: Operand, axis: int, start: Size | None, end: Size | None, step: int, *, shape: Shape
) -> Operand:
    start, length = start or 0, x.shape[axis]
    _FIXED_STEP.require(isinstance(step, int))
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int | None):
        return take(graph, x, axis, *slice(start, end, step).indices(length))
    end = None if isinstance(end, int) and end >= _OPEN_END else end
    result = take(graph, x, axis, start, end, step)
    # PyTorch's formula for the length is the plain one only where it has proved that nothing is clipped.
    _WITHIN_AXIS.require((start, end) == (0, None) or result.shape[axis] == shape[axis])
    return result


@lowers(aten.select.int, given=[_FIXED_INDEX])
def select(graph: Builder, x: Operand, axis: int, index: Size, *, shape: Shape) -> Operand:
    """By a slice, since the runtime's `select` rejects valid shapes."""
    _FIXED_INDEX.require(isinstance(index, int))
    row = x if x.shape[axis] == 1 else take(graph, x, axis, index, None if index == -1 else index + 1)
    return view(graph, row, shape)


@lowers(aten.split_with_sizes.default, given=[_FIXED_SIZES])
def split(graph: Builder, x: Operand, sizes: list[Size], axis: int) -> list[Operand]:
    _FIXED_SIZES.require(all(isinstance(size, int) for size in sizes))
    return [take(graph, x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@lowers(aten.cat.default)
def cat(graph: Builder, parts: list[Operand], axis: int, *, dtype: torch.dtype, shape: Shape) -> Operand:
    parts = [graph.cast(part, dtype) for part in parts if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    if dtype == torch.bool:
        parts = [graph.cast(part, torch.int32) for part in parts]
    axis %= parts[0].rank
    if parts[0].rank > 4:
        parts = [
            view(graph, part, (product(part.shape[:axis]), product(part.shape[axis:]))) for part in parts
        ]
        axis = 1
    joined = graph.cast(graph.call("aten.cat.default", parts, axis), dtype)
    return joined if joined.rank == len(shape) else view(graph, joined, shape)


def broadcast(graph: Builder, x: Operand, shape: Shape) -> Operand:
    x = with_rank(graph, x, len(shape))
    if x.shape == shape:
        return x
    sizes = [new if old == 1 else -1 for old, new in zip(x.shape, shape, strict=True)]
    return graph.call("aten.expand_copy.default", x, sizes, False)


def with_rank(graph: Builder, x: Operand, rank: int) -> Operand:
    return view(graph, x, (1,) * (rank - x.rank) + x.shape)


@lowers(aten.expand.default)
def expand(graph: Builder, x: Operand, *_: object, shape: Shape) -> Operand:
    return broadcast(graph, x, shape)


@lowers(aten.repeat.default)
def repeat(graph: Builder, x: Operand, counts: list[Size]) -> Operand:
    x = with_rank(graph, x, len(counts))
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = broadcast(graph, x, (*before, count, *after))
        elif count != 1:
            rows = view(graph, x, (product(before), 1, size * product(after)))
            copies = broadcast(graph, rows, (rows.shape[0], count, rows.shape[2]))
            x = view(graph, copies, (*before, count * size, *after))
    return x


@lowers(aten.constant_pad_nd.default)
def pad(graph: Builder, x: Operand, amounts: list[int], value: float = 0) -> Operand:
    return graph.call("aten.constant_pad_nd.default", x, amounts, value) if any(amounts) else x
