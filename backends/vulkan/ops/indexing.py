"""Reading elements by index."""

from functools import partial

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.pointwise import broadcast_shape
from ptekit.backends.vulkan.ops.arithmetic import add, binary, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE, as_tensor
from ptekit.backends.vulkan.ops.movement import broadcast, permute, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, bound, product
from ptekit.exir_ext.verdict import Condition

_HAS_AXIS = Condition("its input has no axis")
_FIXED_AXES = Condition("its axes must have fixed sizes")
_NEIGHBOURS = Condition("its indexed axes must be neighbours")
_NO_MASK = Condition("a mask is no index")


@lowers(aten.gather.default, given=[_HAS_AXIS])
def gather(graph: Builder, x: Operand, axis: int, indices: Operand, *_: object) -> Operand:
    _HAS_AXIS.require(x.rank > 0)
    return graph.call("aten.gather.default", x, axis % x.rank, indices, False)


@lowers(aten.index_select.default, given=[_HAS_AXIS])
def index_select(graph: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    """By `gather`, since the runtime's own `index_select` never resizes its result."""
    _HAS_AXIS.require(x.rank > 0)
    axis, count = axis % x.rank, product(indices.shape)
    along = view(graph, indices, (count, *[1] * (x.rank - axis - 1)))
    return gather(graph, x, axis, broadcast(graph, along, (*x.shape[:axis], count, *x.shape[axis + 1 :])))


@lowers(aten.flip.default, given=[_FIXED_AXES])
def flip(graph: Builder, x: Operand, axes: list[int]) -> Operand:
    for axis in axes if x.rank else ():
        _FIXED_AXES.require(isinstance(x.shape[axis], int))
        x = index_select(
            graph, x, axis, Weight.of(torch.arange(bound(x.shape[axis]), dtype=torch.int32).flip(0))
        )
    return x


@lowers(aten.unfold.default, given=[_HAS_AXIS, SHORT_RANGE])
def unfold(graph: Builder, x: Operand, axis: int, size: int, step: int, *, shape: Shape) -> Operand:
    _HAS_AXIS.require(x.rank > 0)
    axis, count = axis % x.rank, graph.worked_out((x.shape[axis] - size) // step + 1)
    if size != step or count * size != x.shape[axis]:
        SHORT_RANGE.require(bound(count) * size <= graph.target.buffer_elements)
        windows = torch.arange(x.bounds[axis], dtype=torch.int32).unfold(0, size, step)
        x = index_select(graph, x, axis, take(graph, Weight.of(windows), 0, 0, count))
    apart = view(graph, x, (*shape[: axis + 1], size, *shape[axis + 1 : -1]))
    return permute(graph, apart, [*range(axis + 1), *range(axis + 2, apart.rank), axis + 1])


@lowers(aten.diagonal.default, given=[_FIXED_AXES])
def diagonal(graph: Builder, x: Operand, offset: int, one: int, other: int) -> Operand:
    axes = [one % x.rank, other % x.rank]
    x = permute(graph, x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    _FIXED_AXES.require(isinstance(area := product(x.shape[-2:]), int))
    rows, columns = x.bounds[-2:]
    along = torch.arange(max(-offset, 0), min(rows, columns - offset), dtype=torch.int32)
    return index_select(
        graph, view(graph, x, (*x.shape[:-2], area)), -1, Weight.of(along * (columns + 1) + offset)
    )


INDEX_CONDITIONS = (_NEIGHBOURS, _NO_MASK, SHORT_RANGE)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, given=INDEX_CONDITIONS[1:])
def index(graph: Builder, x: Operand, given: list[Operand | None]) -> Operand:
    axes = [axis for axis, indices in enumerate(given) if indices is not None]
    if axes[-1] - axes[0] >= len(axes):
        # Their result's axes then come first.
        x = permute(graph, x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        given = [given[axis] for axis in axes]
    rows, axis, flat, shape = flatten_indexing(graph, x, given)
    return view(graph, index_select(graph, rows, axis, flat), shape)


def flatten_indexing(
    graph: Builder, x: Operand, given: list[Operand | None]
) -> tuple[Operand, int, Operand, Shape]:
    """Index tensors on neighbouring axes become one index into those axes, flattened.

    Gives x in that form, the axis, the index, and the shape of `x[given]`.
    """
    axes = [axis for axis, indices in enumerate(given) if indices is not None]
    tensors = [indices for indices in given if indices is not None]
    _NEIGHBOURS.require(axes == list(range(axes[0], axes[-1] + 1)))
    _NO_MASK.require(all(indices.dtype in (torch.int32, torch.int64) for indices in tensors))
    before, indexed, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]

    flat: Operand | None = None
    for indices, size in zip(tensors, indexed, strict=True):
        length = view(graph, as_tensor(graph, size), ())
        if isinstance(indices, Weight) and isinstance(size, int):
            wrapped: Operand = Weight.derive(partial(torch.remainder, other=size), indices)
        else:
            wrapped = add(
                graph, indices, multiply(graph, binary(graph, "aten.lt.Tensor", indices, 0), length)
            )
        flat = wrapped if flat is None else add(graph, multiply(graph, flat, length), wrapped)
    rows = view(graph, x, (*before, product(indexed), *after))
    return rows, axes[0], flat or tensors[0], (*before, *broadcast_shape(*tensors), *after)
