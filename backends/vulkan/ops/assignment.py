"""Writes into part of a tensor. No kernel scatters, so each place gathers what it is to hold."""

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.arithmetic import add, maximum, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor, counting
from ptekit.backends.vulkan.ops.indexing import INDEX_CONDITIONS, flatten_indexing, index_select
from ptekit.backends.vulkan.ops.logic import where
from ptekit.backends.vulkan.ops.movement import broadcast, cat, take, view
from ptekit.backends.vulkan.ops.reduction import MAX, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.scattering import FEW_PLACES, index_add
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import Condition

_ONE_VALUE = Condition("with a mask, it must write one value")
_FIXED_START = Condition("its start and step must be fixed, and count from the front of a dynamic axis")
_HAS_AXIS = Condition("its input has no axis")


@lowers(aten.copy.default)
def copy(
    graph: Builder, _: Operand, source: Operand, *__: object, dtype: torch.dtype, shape: Shape
) -> Operand:
    return broadcast(
        graph, view(graph, graph.cast(source, dtype), source.shape[-len(shape) :] if shape else ()), shape
    )


@lowers(aten.index_copy.default, given=[_HAS_AXIS, FEW_PLACES])
def index_copy(graph: Builder, x: Operand, axis: int, indices: Operand, values: Operand) -> Operand:
    _HAS_AXIS.require(x.rank > 0)
    axis, count = axis % x.rank, product(indices.shape)
    values = view(graph, values, _resized(x, axis, count))
    both = cat(
        graph,
        [x, values],
        axis,
        dtype=graph.gpu_dtype(x.dtype),
        shape=_resized(x, axis, x.shape[axis] + count),
    )
    return index_select(graph, both, axis, _sources(graph, view(graph, indices, (count,)), x.shape[axis]))


def _resized(x: Operand, axis: int, size: Size) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _sources(graph: Builder, indices: Operand, length: Size) -> Operand:
    """For each place: itself or, if the k-th index names it, `length + k`."""
    (count,) = indices.shape
    if isinstance(indices, Weight) and isinstance(length, int):

        def known(places: torch.Tensor) -> torch.Tensor:
            numbers = torch.arange(length + len(places), dtype=torch.int32, device=places.device)
            return numbers[:length].index_put((places,), numbers[length:])

        return Weight.derive(known, indices)
    FEW_PLACES.require(bound(count) * bound(length) <= graph.target.buffer_elements)
    graph.keep_in_float32("it counts places")
    places, ranks, total = graph.shared(
        (_sources, count, length),
        lambda: (
            counting(graph, length, dtype=torch.float32),
            counting(graph, count),
            as_tensor(graph, length),
        ),
    )
    gaps = unary(graph, "aten.abs.default", subtract(graph, view(graph, indices, (count, 1)), places))
    is_named = subtract(graph, 1.0, unary(graph, "aten.clamp.default", gaps, 0, 1))
    offers = multiply(graph, is_named, view(graph, add(graph, ranks, total), (count, 1)))
    best = view(graph, reduce(graph, MAX, offers, [0]), (length,))
    return graph.cast(maximum(graph, best, places), torch.int32)


@lowers(aten.index_put.default, given=[_ONE_VALUE, FEW_PLACES, *INDEX_CONDITIONS])
def index_put(
    graph: Builder, x: Operand, given: list[Operand | None], values: Operand, accumulates: bool
) -> Operand:
    dtype, mask = graph.gpu_dtype(x.dtype), given[-1]
    if mask and mask.dtype == torch.bool and not any(given[:-1]):
        _ONE_VALUE.require(product(values.shape) == 1)
        chosen = view(graph, mask, (*mask.shape, *[1] * (x.rank - mask.rank - len(given) + 1)))
        value = view(graph, graph.cast(values, dtype), ())
        return where(graph, chosen, add(graph, x, value) if accumulates else value, x, dtype=dtype)
    rows, axis, flat, shape = flatten_indexing(graph, x, given)
    values = copy(graph, x, values, dtype=dtype, shape=shape)
    if accumulates:
        return view(graph, index_add(graph, rows, axis, flat, values, dtype=dtype), x.shape)
    return view(graph, index_copy(graph, rows, axis, flat, values), x.shape)


@lowers(aten.slice_scatter.default, given=[_FIXED_START, FEW_PLACES])
def slice_scatter(
    graph: Builder, x: Operand, values: Operand, axis: int, start: Size | None, _: Size | None, step: Size
) -> Operand:
    axis, start, dtype = axis % x.rank, start or 0, graph.gpu_dtype(x.dtype)
    length, count = x.shape[axis], values.shape[axis]
    if count == length:
        return graph.cast(values, dtype)
    _FIXED_START.require(
        isinstance(start, int) and isinstance(step, int) and (start >= 0 or isinstance(length, int))
    )
    first = slice(bound(start), None).indices(bound(length))[0]
    if not (isinstance(length, int) and isinstance(count, int) and step == 1):
        return index_copy(graph, x, axis, counting(graph, count, first, bound(step)), values)
    before = [take(graph, x, axis, 0, first)] if first else []
    after = [take(graph, x, axis, first + count, length)] if first + count < length else []
    return cat(graph, [*before, values, *after], axis, dtype=dtype, shape=x.shape)


@lowers(aten.select_scatter.default, given=[_FIXED_START, FEW_PLACES])
def select_scatter(graph: Builder, x: Operand, values: Operand, axis: int, index: Size) -> Operand:
    return slice_scatter(graph, x, view(graph, values, _resized(x, axis % x.rank, 1)), axis, index, None, 1)
