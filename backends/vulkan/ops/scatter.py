"""`scatter`, `scatter_add` and `index_add`.

No kernel scatters, so each index is compared with each position.
"""

import math

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.ops.arithmetic import Term, add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor, iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import broadcast, cat, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, reduce, reduction
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, product
from ptekit.exir_ext.verdict import Condition

FEW_INDICES = Condition("it has too many indices to compare with every position")
_SAME_ROWS = Condition("along each other axis, its indices must cover the input or have a fixed size")


def _rows(builder: Builder, x: Operand, axis: int) -> Operand:
    """Returns `x` as a matrix whose rows lie along `axis`."""
    transposed = transpose(builder, x, axis, -1)
    return view(builder, transposed, (product(transposed.shape[:-1]), transposed.size(-1)))


def _from_rows(builder: Builder, rows: Operand, like: Operand, axis: int) -> Operand:
    """Undoes `_rows`, giving the matrix the shape of `like`."""
    shape = list(like.shape)
    if shape:
        shape[axis], shape[-1] = shape[-1], shape[axis]
    return transpose(builder, view(builder, rows, tuple(shape)), axis, -1)


def _extended(builder: Builder, x: Operand, axis: int, size: Size, filler: int) -> Operand:
    """Lengthens an axis to this size."""
    _SAME_ROWS.require(isinstance(size, int) and isinstance(x.shape[axis], int))
    dtype = builder.gpu_dtype(x.dtype)
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    rest = broadcast(builder, builder.cast(filler, dtype), (*before, size - x.shape[axis], *after))
    return cat(builder, [x, rest], axis, dtype=dtype, shape=(*before, size, *after))


def _match_indices(
    builder: Builder, x: Operand, axis: int, indices: Operand, source: Term
) -> tuple[Operand, Operand, Formula]:
    """Returns `x` and the values as matrices, and a mask of which index points to which position.

    The mask's axes are the row, the index and the position.
    """
    builder.keep_in_float32("it computes indices in floats")
    _SAME_ROWS.require(indices.rank == x.rank)
    values = builder.cast(source, builder.gpu_dtype(x.dtype))
    if values.rank:
        for other, size in enumerate(indices.shape):
            values = take(builder, values, other, 0, size)
    values = broadcast(builder, values, indices.shape)
    for other, size in enumerate(x.shape):
        if other != axis % x.rank and indices.shape[other] != size:
            # An index of -1 points to no position.
            indices = _extended(builder, indices, other, size, -1)
            values = _extended(builder, values, other, size, 0)
    rows = _rows(builder, x, axis)
    index_rows = _rows(builder, indices, axis)
    value_rows = _rows(builder, values, axis)
    FEW_INDICES.require(math.prod(index_rows.bounds) * rows.bounds[1] <= builder.target.buffer_elements)
    targets = Formula.of(builder, view(builder, index_rows, (*index_rows.shape, 1)))
    positions = iota(builder, rows.shape[1], dtype=torch.float32)
    return rows, value_rows, abs(targets - positions) < 0.5


@lowers(aten.scatter.src, aten.scatter.value, given=[_SAME_ROWS, FEW_INDICES])
def scatter(
    builder: Builder, x: Operand, axis: int, indices: Operand, source: Term, *, dtype: torch.dtype
) -> Operand:
    """Gathers from `x` and the values, concatenated. Of several indices of one position, the last wins."""
    rows, values, is_target = _match_indices(builder, x, axis, indices, source)
    row_count, length = rows.shape
    count = values.shape[1]
    value_positions = view(
        builder, add(builder, iota(builder, count), as_tensor(builder, length)), (count, 1)
    )
    candidates = is_target.choose(
        Formula.of(builder, value_positions), iota(builder, length, dtype=torch.float32)
    )
    sources = builder.cast(
        view(builder, reduce(builder, MAX, candidates.value, [1]), rows.shape), torch.int32
    )
    joined = cat(builder, [rows, values], 1, dtype=dtype, shape=(row_count, length + count))
    return _from_rows(builder, builder.call(GATHER, joined, 1, sources, False), x, axis)


@lowers(aten.scatter_add.default, given=[_SAME_ROWS, FEW_INDICES])
def scatter_add(
    builder: Builder, x: Operand, axis: int, indices: Operand, source: Operand, *, dtype: torch.dtype
) -> Operand:
    rows, values, is_target = _match_indices(builder, x, axis, indices, source)
    terms = is_target.choose(view(builder, values, (*values.shape, 1)), 0).value
    sums = reduction(builder, terms, [1], op=aten.sum.dim_IntList, dtype=terms.dtype, shape=rows.shape)
    return _from_rows(builder, builder.cast(add(builder, rows, sums), dtype), x, axis)


@lowers(aten.index_add.default, given=[_SAME_ROWS, FEW_INDICES])
def index_add(
    builder: Builder,
    x: Operand,
    axis: int,
    indices: Operand,
    values: Operand,
    alpha: float = 1,
    *,
    dtype: torch.dtype,
) -> Operand:
    index_shape: Shape = ()
    value_shape: Shape = ()
    if x.rank:
        count = product(indices.shape)
        before = x.shape[: axis % x.rank]
        after = x.shape[axis % x.rank + 1 :]
        index_shape = (count, *[1] * len(after))
        value_shape = (*before, count, *after)
    values = view(builder, values, value_shape)
    indices = broadcast(builder, view(builder, indices, index_shape), values.shape)
    if alpha != 1:
        values = multiply(builder, values, alpha)
    return scatter_add(builder, x, axis, indices, values, dtype=dtype)
