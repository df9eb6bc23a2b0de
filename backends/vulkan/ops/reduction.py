"""Reductions, cumulative sums and products, and softmax."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import CAT, GATHER, SLICE
from ptekit.backends.vulkan.kernels.reduction import can_reduce
from ptekit.backends.vulkan.ops.arithmetic import add, divide, log, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder, overridable
from ptekit.backends.vulkan.ops.movement import broadcast, pad, permute, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, bound, product
from ptekit.exir_ext.verdict import Refusal

MEAN = "aten.mean.dim"
SUM = "aten.sum.dim_IntList"
MAX = "aten.amax.default"
# The shader for two axes adds term after term, so a large image would lose digits.
_MOST_TERMS = 2**14
_KERNELS = {
    aten.sum.dim_IntList: SUM,
    aten.sum.default: SUM,
    aten.mean.dim: MEAN,
    aten.mean.default: MEAN,
    aten.amax.default: MAX,
    aten.max.default: MAX,
    aten.min.default: "aten.amin.default",
    aten.amin.default: "aten.amin.default",
}


@lowers(*_KERNELS)
def reduction(
    builder: Builder,
    x: Operand,
    axes: object = None,
    *_: object,
    op: OpOverload,
    dtype: torch.dtype,
    shape: Shape,
) -> Operand:
    # No axes means all of them. In the overloads that take none, the second argument is a dtype.
    chosen = axes if isinstance(axes, list) and axes else range(x.rank)
    kernel = _KERNELS[op]
    count = bound(product(tuple(x.shape[axis] for axis in chosen if x.rank)))
    # A float counts up to 2**24 bools exactly.
    if dtype == torch.int32 and not (x.dtype == torch.bool and count <= 2**24):
        return view(builder, _reduce_integers(builder, kernel, builder.cast(x, dtype), chosen), shape)
    if dtype == torch.bool:
        x = builder.cast(x, torch.bool)
    x = builder.cast(x, torch.float32)
    if kernel == SUM:
        x = pad_if_emptiable(builder, x, chosen)
    return builder.cast(view(builder, reduce(builder, kernel, x, chosen), shape), dtype)


def _reduce_integers(builder: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Reduces integers exactly. The reduction shaders take only floats, which would round."""
    rows = axes_last(builder, x, axes)
    if kernel == SUM:
        length = rows.shape[-1]
        zero = broadcast(builder, builder.cast(0, torch.int32), (*rows.shape[:-1], 1))
        if not isinstance(length, int):
            # A leading zero gives an empty row a sum.
            rows = builder.call(CAT, [zero, builder.call(SLICE, rows, 1, 0, length, 1)], 1)
        return take(builder, cumulative_sum(builder, rows, 1, None, dtype=torch.int32), 1, -1, None)
    indices = builder.call("aten.argmax.default" if kernel == MAX else "aten.argmin.default", rows, 1, True)
    return builder.call(GATHER, rows, 1, indices, False)


def axes_last(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    """Returns `x` as a matrix, with these axes flattened into its rows."""
    last = sorted(axis % x.rank for axis in axes if x.rank)
    others = [axis for axis in range(x.rank) if axis not in last]
    sizes = (product(tuple(x.shape[axis] for axis in group)) for group in (others, last))
    return view(builder, permute(builder, x, [*others, *last]), tuple(sizes))


@lowers(aten.max.dim, aten.min.dim)
def reduce_with_indices(
    builder: Builder, x: Operand, axis: int, _: bool, *, op: OpOverload, dtype: torch.dtype, shape: Shape
) -> list[Operand]:
    value_op, index_op = (aten.amax, aten.argmax) if op is aten.max.dim else (aten.amin, aten.argmin)
    numbers = builder.cast(x, torch.int32) if x.dtype == torch.bool else x
    return [
        reduction(builder, x, [axis], op=value_op.default, dtype=dtype, shape=shape),
        arg_reduce(builder, numbers, axis, True, op=index_op.default, shape=shape),
    ]


def pad_if_emptiable(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    """Appends a zero along each of these axes that may be empty, where a reduction would write nothing."""
    if x.rank == 0:
        return x
    for axis in axes:
        if x.shape[axis] not in builder.sizes_that_may_be_zero:
            continue
        axis %= x.rank
        # If the tensor is too large for this, the report's warning about empty inputs stands.
        with suppress(Refusal):
            # Broadcasting makes an empty axis 1 long, so it is cut to its true size first.
            exact = builder.call(SLICE, x, axis, 0, x.shape[axis], 1)
            x = pad(builder, exact, [0, 0] * (x.rank - 1 - axis) + [0, 1])
    return x


@lowers(aten.argmax.default, aten.argmin.default)
def arg_reduce(
    builder: Builder, x: Operand, axis: int | None, _: bool, *, op: OpOverload, shape: Shape
) -> Operand:
    if axis is None or x.rank == 0:
        rows = view(builder, x, (product(x.shape),))
    else:
        rows = permute(builder, x, [*(other for other in range(x.rank) if other != axis % x.rank), axis])
    return view(builder, builder.call(str(op), rows, rows.rank - 1, True), shape)


@lowers(aten.cumsum.default)
def cumulative_sum(builder: Builder, x: Operand, axis: int, _: object, *, dtype: torch.dtype) -> Operand:
    return _scan(builder, add, 0, builder.cast(x, dtype), axis)


@lowers(aten.cumprod.default)
def cumulative_product(builder: Builder, x: Operand, axis: int, _: object, *, dtype: torch.dtype) -> Operand:
    return _scan(builder, multiply, 1, builder.cast(x, dtype), axis)


@lowers(aten.prod.default, aten.prod.dim_int)
def total_product(
    builder: Builder, x: Operand, axis: object, *_: object, dtype: torch.dtype, shape: Shape
) -> Operand:
    rows = axes_last(builder, x, [axis] if isinstance(axis, int) else range(x.rank))
    return view(
        builder, take(builder, cumulative_product(builder, rows, 1, None, dtype=dtype), 1, -1, None), shape
    )


def _scan(builder: Builder, combine: Callable[..., Operand], neutral: int, x: Operand, axis: int) -> Operand:
    """Computes an inclusive scan, by combining `x` with itself shifted by 1, 2, 4 and so on."""
    builder.keep_in_float32("float16 could overflow in it, or has too few digits for it")
    shape = x.shape
    axis %= max(x.rank, 1)
    if not 0 < x.rank <= 4:
        size = shape[axis] if shape else 1
        x = view(builder, x, (product(shape[:axis]), size, product(shape[axis + 1 :])))
        axis = 1
    length = x.shape[axis]
    for step in range((bound(length) - 1).bit_length()):
        prefix_shape = (*x.shape[:axis], 2**step, *x.shape[axis + 1 :])
        prefix = broadcast(builder, builder.cast(neutral, x.dtype), prefix_shape)
        shifted = take(builder, builder.call(CAT, [prefix, x], axis), axis, 0, length)
        x = combine(builder, x, shifted)
    return view(builder, x, shape)


@overridable
def reduce(builder: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Reduces axis by axis, keeping each with size 1. A mean of means over equal counts is the mean."""
    remaining = sorted(axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1)
    no_dtype = [None] if "dtype" in KERNELS[kernel].parameters else []
    is_short = kernel not in (SUM, MEAN) or bound(product(x.shape[-2:])) <= _MOST_TERMS
    if is_short and 3 <= x.rank <= builder.target.texture_rank and remaining[-2:] == [x.rank - 2, x.rank - 1]:
        x = builder.call(kernel, x, remaining[-2:], True, *no_dtype)
        remaining = remaining[:-2]
    for axis in reversed(remaining):
        if can_reduce(x, axis):
            x = builder.call(kernel, x, [axis], True, *no_dtype)
        else:
            before = x.shape[:axis]
            after = x.shape[axis + 1 :]
            as_height = view(builder, x, (product(before), x.shape[axis], product(after)))
            x = view(builder, builder.call(kernel, as_height, [1], True, *no_dtype), (*before, 1, *after))
    return x


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(builder: Builder, x: Operand, axis: int, _: object) -> Operand:
    _shifted, exponentials, total = _softmax_terms(builder, x, axis)
    return divide(builder, exponentials, total)


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(builder: Builder, x: Operand, axis: int, _: object) -> Operand:
    shifted, _exponentials, total = _softmax_terms(builder, x, axis)
    return subtract(builder, shifted, log(builder, total))


def _softmax_terms(builder: Builder, x: Operand, axis: int) -> tuple[Operand, Operand, Operand]:
    """Returns `x` minus its maximum, the exponentials of that, and their sum.

    Softmax is decomposed because the runtime's own shaders are wrong on rows that do not fill a work group,
    on rows masked with the lowest float, and on -inf.
    """
    shifted = subtract(builder, x, reduce(builder, MAX, x, [axis]))
    exponentials = unary(builder, "aten.exp.default", shifted)
    return shifted, exponentials, reduce(builder, SUM, exponentials, [axis])
