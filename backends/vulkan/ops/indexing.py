"""Operators that read elements by index."""

from functools import partial

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.pointwise import broadcast_shape
from ptekit.backends.vulkan.ops.arithmetic import add, binary, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE, as_tensor
from ptekit.backends.vulkan.ops.movement import broadcast, permute, take, view, with_rank
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, bound, product
from ptekit.exir_ext.verdict import Condition

_HAS_AXIS = Condition("its input has no axis")
_FIXED_AXES = Condition("its axes must have fixed sizes")
_NEIGHBOURS = Condition("its indexed axes must be neighbours")
_NO_MASK = Condition("a mask is no index")


@lowers(aten.gather.default)
def gather(builder: Builder, x: Operand, axis: int, indices: Operand, *_: object) -> Operand:
    if not (x.rank and indices.rank):
        picked = gather(builder, with_rank(builder, x, 1), 0, with_rank(builder, indices, 1))
        return view(builder, picked, indices.shape)
    return builder.call("aten.gather.default", x, axis % x.rank, indices, False)


@lowers(aten.index_select.default, given=[_HAS_AXIS])
def index_select(builder: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    """Lowers to `gather`, since the runtime's own `index_select` never resizes its result."""
    _HAS_AXIS.require(x.rank > 0)
    axis %= x.rank
    count = product(indices.shape)
    aligned = view(builder, indices, (count, *[1] * (x.rank - axis - 1)))
    return gather(
        builder, x, axis, broadcast(builder, aligned, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    )


@lowers(aten.flip.default, given=[_FIXED_AXES])
def flip(builder: Builder, x: Operand, axes: list[int]) -> Operand:
    if x.rank == 0:
        return x
    for axis in axes:
        _FIXED_AXES.require(isinstance(x.shape[axis], int))
        descending = torch.arange(x.bounds[axis], dtype=torch.int32).flip(0)
        x = index_select(builder, x, axis, Weight.of(descending))
    return x


@lowers(aten.unfold.default, given=[_HAS_AXIS, SHORT_RANGE])
def unfold(builder: Builder, x: Operand, axis: int, size: int, step: int, *, shape: Shape) -> Operand:
    _HAS_AXIS.require(x.rank > 0)
    axis %= x.rank
    count = builder.materialize_size((x.shape[axis] - size) // step + 1)
    if size != step or count * size != x.shape[axis]:
        SHORT_RANGE.require(bound(count) * size <= builder.target.buffer_elements)
        windows = torch.arange(x.bounds[axis], dtype=torch.int32).unfold(0, size, step)
        x = index_select(builder, x, axis, take(builder, Weight.of(windows), 0, 0, count))
    by_window = view(builder, x, (*shape[: axis + 1], size, *shape[axis + 1 : -1]))
    return permute(builder, by_window, [*range(axis + 1), *range(axis + 2, by_window.rank), axis + 1])


@lowers(aten.diagonal.default, given=[_FIXED_AXES])
def diagonal(builder: Builder, x: Operand, offset: int, one: int, other: int) -> Operand:
    axes = [one % x.rank, other % x.rank]
    x = permute(builder, x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    area = product(x.shape[-2:])
    _FIXED_AXES.require(isinstance(area, int))
    rows, columns = x.bounds[-2:]
    diagonal_rows = torch.arange(max(-offset, 0), min(rows, columns - offset), dtype=torch.int32)
    positions = Weight.of(diagonal_rows * (columns + 1) + offset)
    return index_select(builder, view(builder, x, (*x.shape[:-2], area)), -1, positions)


INDEX_CONDITIONS = (_NEIGHBOURS, _NO_MASK, SHORT_RANGE)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, given=[_NO_MASK, SHORT_RANGE])
def index(builder: Builder, x: Operand, subscripts: list[Operand | None]) -> Operand:
    axes = [axis for axis, indices in enumerate(subscripts) if indices is not None]
    if axes[-1] - axes[0] >= len(axes):
        # The indexed axes are not neighbours, so PyTorch puts the indices' axes first in the result.
        x = permute(builder, x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        subscripts = [subscripts[axis] for axis in axes]
    rows, axis, flat, shape = flatten_indexing(builder, x, subscripts)
    return view(builder, index_select(builder, rows, axis, flat), shape)


def flatten_indexing(
    builder: Builder, x: Operand, subscripts: list[Operand | None]
) -> tuple[Operand, int, Operand, Shape]:
    """Turns index tensors on neighbouring axes into one index into those axes, flattened.

    Returns `x` with those axes flattened, the flattened axis, the index, and the shape of `x[subscripts]`.
    """
    axes = [axis for axis, indices in enumerate(subscripts) if indices is not None]
    tensors = [indices for indices in subscripts if indices is not None]
    _NEIGHBOURS.require(axes == list(range(axes[0], axes[-1] + 1)))
    _NO_MASK.require(all(indices.dtype in (torch.int32, torch.int64) for indices in tensors))
    before = x.shape[: axes[0]]
    indexed = x.shape[axes[0] : axes[-1] + 1]
    after = x.shape[axes[-1] + 1 :]

    flat: Operand | None = None
    for indices, size in zip(tensors, indexed, strict=True):
        length = view(builder, as_tensor(builder, size), ())
        if isinstance(indices, Weight) and isinstance(size, int):
            wrapped: Operand = Weight.derive(partial(torch.remainder, other=size), indices)
        else:
            is_negative = binary(builder, "aten.lt.Tensor", indices, 0)
            wrapped = add(builder, indices, multiply(builder, is_negative, length))
        flat = wrapped if flat is None else add(builder, multiply(builder, flat, length), wrapped)
    rows = view(builder, x, (*before, product(indexed), *after))
    return rows, axes[0], flat or tensors[0], (*before, *broadcast_shape(*tensors), *after)
