"""Writes and sums at indices that differ from row to row. Every index is compared with every place."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor, counting
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import broadcast, cat, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, reduce, reduction
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, product
from ptekit.exir_ext.verdict import Condition

FEW_PLACES = Condition("it has too many indices to compare with every place")
_SAME_ROWS = Condition("its indices must cover all of the other axes")


def _rows(graph: Builder, x: Operand, axis: int) -> Operand:
    turned = transpose(graph, x, axis, -1)
    return view(graph, turned, (product(turned.shape[:-1]), turned.size(-1)))


def _from_rows(graph: Builder, rows: Operand, like: Operand, axis: int) -> Operand:
    shape = list(like.shape)
    if shape:
        shape[axis], shape[-1] = shape[-1], shape[axis]
    return transpose(graph, view(graph, rows, tuple(shape)), axis, -1)


def _matched(
    graph: Builder, x: Operand, axis: int, indices: Operand, given: Any
) -> tuple[Operand, Operand, Formula]:
    """x and the values as rows. Then, by row, index and place, whether that index names that place."""
    graph.keep_in_float32("it counts places")
    _SAME_ROWS.require(
        indices.rank == x.rank
        and all(size == x.shape[other] for other, size in enumerate(indices.shape) if other != axis % x.rank)
    )
    values = graph.cast(given, graph.gpu_dtype(x.dtype))
    for other, size in enumerate(indices.shape if values.rank else ()):
        values = take(graph, values, other, 0, size)
    rows, places, values = (
        _rows(graph, each, axis) for each in (x, indices, broadcast(graph, values, indices.shape))
    )
    FEW_PLACES.require(math.prod(places.bounds) * rows.bounds[1] <= graph.target.buffer_elements)
    named = Formula.of(graph, view(graph, places, (*places.shape, 1)))
    return rows, values, abs(named - counting(graph, rows.shape[1], dtype=torch.float32)) < 0.5


@lowers(aten.scatter.src, aten.scatter.value, given=[_SAME_ROWS, FEW_PLACES])
def scatter(
    graph: Builder, x: Operand, axis: int, indices: Operand, given: Any, *, dtype: torch.dtype
) -> Operand:
    """Of several indices that name one place, the last counts."""
    rows, values, is_named = _matched(graph, x, axis, indices, given)
    (others, length), count = rows.shape, values.shape[1]
    own = view(graph, add(graph, counting(graph, count), as_tensor(graph, length)), (count, 1))
    offers = is_named.choose(Formula.of(graph, own), counting(graph, length, dtype=torch.float32))
    sources = graph.cast(view(graph, reduce(graph, MAX, offers.value, [1]), rows.shape), torch.int32)
    both = cat(graph, [rows, values], 1, dtype=dtype, shape=(others, length + count))
    return _from_rows(graph, graph.call(GATHER, both, 1, sources, False), x, axis)


@lowers(aten.scatter_add.default, given=[_SAME_ROWS, FEW_PLACES])
def scatter_add(
    graph: Builder, x: Operand, axis: int, indices: Operand, given: Operand, *, dtype: torch.dtype
) -> Operand:
    rows, values, is_named = _matched(graph, x, axis, indices, given)
    terms = is_named.choose(view(graph, values, (*values.shape, 1)), 0).value
    sums = reduction(graph, terms, [1], op=aten.sum.dim_IntList, dtype=terms.dtype, shape=rows.shape)
    return _from_rows(graph, graph.cast(add(graph, rows, sums), dtype), x, axis)


@lowers(aten.index_add.default, given=[_SAME_ROWS, FEW_PLACES])
def index_add(
    graph: Builder,
    x: Operand,
    axis: int,
    indices: Operand,
    values: Operand,
    alpha: float = 1,
    *,
    dtype: torch.dtype,
) -> Operand:
    along: Shape = (product(indices.shape), *[1] * (x.rank - axis % x.rank - 1)) if x.rank else ()
    values = view(
        graph, values, (*x.shape[: axis % x.rank], along[0], *x.shape[axis % x.rank + 1 :]) if x.rank else ()
    )
    everywhere = broadcast(graph, view(graph, indices, along), values.shape)
    return scatter_add(
        graph, x, axis, everywhere, values if alpha == 1 else multiply(graph, values, alpha), dtype=dtype
    )
