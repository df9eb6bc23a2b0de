"""Sums, means, extremes and softmax."""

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

MEAN, SUM, MAX = "aten.mean.dim", "aten.sum.dim_IntList", "aten.amax.default"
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
    graph: Builder,
    x: Operand,
    axes: object = None,
    *_: object,
    op: OpOverload,
    dtype: torch.dtype,
    shape: Shape,
) -> Operand:
    # No axes means all of them. In the overloads that take none, the second argument is a dtype.
    chosen = axes if isinstance(axes, list) and axes else range(x.rank)
    kernel, count = _KERNELS[op], bound(product(tuple(x.shape[axis] for axis in chosen if x.rank)))
    if dtype == torch.int32 and not (x.dtype == torch.bool and count <= 2**24):
        return view(graph, _of_whole_numbers(graph, kernel, graph.cast(x, dtype), chosen), shape)
    x = graph.cast(graph.cast(x, torch.bool) if dtype == torch.bool else x, torch.float32)
    x = never_empty(graph, x, chosen) if kernel == SUM else x
    return graph.cast(view(graph, reduce(graph, kernel, x, chosen), shape), dtype)


def _of_whole_numbers(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """The shaders that reduce take floats only, which would round."""
    rows = axes_last(graph, x, axes)
    if kernel == SUM:
        length = rows.shape[-1]
        zero = broadcast(graph, graph.cast(0, torch.int32), (*rows.shape[:-1], 1))
        rows = (
            rows
            if isinstance(length, int)
            else graph.call(CAT, [zero, graph.call(SLICE, rows, 1, 0, length, 1)], 1)
        )
        return take(graph, running_sum(graph, rows, 1, None, dtype=torch.int32), 1, -1, None)
    places = graph.call("aten.argmax.default" if kernel == MAX else "aten.argmin.default", rows, 1, True)
    return graph.call(GATHER, rows, 1, places, False)


def axes_last(graph: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    """As a matrix, whose rows hold these axes."""
    last = sorted(axis % x.rank for axis in axes if x.rank)
    others = [axis for axis in range(x.rank) if axis not in last]
    sizes = (product(tuple(x.shape[axis] for axis in group)) for group in (others, last))
    return view(graph, permute(graph, x, [*others, *last]), tuple(sizes))


@lowers(aten.max.dim, aten.min.dim)
def extreme_and_position(
    graph: Builder, x: Operand, axis: int, _: bool, *, op: OpOverload, dtype: torch.dtype, shape: Shape
) -> list[Operand]:
    value, position = (aten.amax, aten.argmax) if op is aten.max.dim else (aten.amin, aten.argmin)
    numbers = graph.cast(x, torch.int32) if x.dtype == torch.bool else x
    return [
        reduction(graph, x, [axis], op=value.default, dtype=dtype, shape=shape),
        position_of_extreme(graph, numbers, axis, True, op=position.default, shape=shape),
    ]


def never_empty(graph: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    """With a zero after each of these axes that may be empty, where a reduction would write nothing."""
    for axis in (axis % x.rank for axis in axes if x.rank and x.shape[axis] in graph.emptiable):
        # If it is too large for this, the report's warning about empty inputs stands.
        with suppress(Refusal):
            # Broadcasting makes an empty axis 1 long, so it is cut to its true size first.
            exact = graph.call(SLICE, x, axis, 0, x.shape[axis], 1)
            x = pad(graph, exact, [0, 0] * (x.rank - 1 - axis) + [0, 1])
    return x


@lowers(aten.argmax.default, aten.argmin.default)
def position_of_extreme(
    graph: Builder, x: Operand, axis: int | None, _: bool, *, op: OpOverload, shape: Shape
) -> Operand:
    if axis is None or x.rank == 0:
        rows = view(graph, x, (product(x.shape),))
    else:
        rows = permute(graph, x, [*(other for other in range(x.rank) if other != axis % x.rank), axis])
    return view(graph, graph.call(str(op), rows, rows.rank - 1, True), shape)


@lowers(aten.cumsum.default)
def running_sum(graph: Builder, x: Operand, axis: int, _: object, *, dtype: torch.dtype) -> Operand:
    return _running(graph, add, 0, graph.cast(x, dtype), axis)


@lowers(aten.cumprod.default)
def running_product(graph: Builder, x: Operand, axis: int, _: object, *, dtype: torch.dtype) -> Operand:
    return _running(graph, multiply, 1, graph.cast(x, dtype), axis)


@lowers(aten.prod.default, aten.prod.dim_int)
def total_product(
    graph: Builder, x: Operand, axis: object, *_: object, dtype: torch.dtype, shape: Shape
) -> Operand:
    rows = axes_last(graph, x, [axis] if isinstance(axis, int) else range(x.rank))
    return view(graph, take(graph, running_product(graph, rows, 1, None, dtype=dtype), 1, -1, None), shape)


def _running(graph: Builder, combine: Callable[..., Operand], neutral: int, x: Operand, axis: int) -> Operand:
    """Combines x with itself, shifted by 1, 2, 4 and so on."""
    graph.keep_in_float32("float16 could overflow in it, or has too few digits for it")
    shape, axis = x.shape, axis % max(x.rank, 1)
    if not 0 < x.rank <= 4:
        x, axis = (
            view(
                graph,
                x,
                (product(shape[:axis]), x.size(axis - x.rank) if shape else 1, product(shape[axis + 1 :])),
            ),
            1,
        )
    length = x.shape[axis]
    for step in range((bound(length) - 1).bit_length()):
        start = broadcast(
            graph, graph.cast(neutral, x.dtype), (*x.shape[:axis], 2**step, *x.shape[axis + 1 :])
        )
        x = combine(graph, x, take(graph, graph.call(CAT, [start, x], axis), axis, 0, length))
    return view(graph, x, shape)


@overridable
def reduce(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Reduces axis by axis, keeping each as 1. A mean of means over equal counts is the mean."""
    left = sorted(axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1)
    no_dtype = [None] if "dtype" in KERNELS[kernel].parameters else []
    is_short = kernel not in (SUM, MEAN) or bound(product(x.shape[-2:])) <= _MOST_TERMS
    if is_short and 3 <= x.rank <= graph.target.texture_rank and left[-2:] == [x.rank - 2, x.rank - 1]:
        x, left = graph.call(kernel, x, left[-2:], True, *no_dtype), left[:-2]
    for axis in reversed(left):
        if can_reduce(x, axis):
            x = graph.call(kernel, x, [axis], True, *no_dtype)
        else:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            as_height = view(graph, x, (product(before), x.shape[axis], product(after)))
            x = view(graph, graph.call(kernel, as_height, [1], True, *no_dtype), (*before, 1, *after))
    return x


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(graph: Builder, x: Operand, axis: int, _: object) -> Operand:
    _shifted, powers, total = _softmax_terms(graph, x, axis)
    return divide(graph, powers, total)


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(graph: Builder, x: Operand, axis: int, _: object) -> Operand:
    shifted, _powers, total = _softmax_terms(graph, x, axis)
    return subtract(graph, shifted, log(graph, total))


def _softmax_terms(graph: Builder, x: Operand, axis: int) -> tuple[Operand, Operand, Operand]:
    """Composed, because the runtime's own shaders are wrong on rows that do not fill a work group,
    on rows masked with the lowest float, and on -inf.
    """
    shifted = subtract(graph, x, reduce(graph, MAX, x, [axis]))
    powers = unary(graph, "aten.exp.default", shifted)
    return shifted, powers, reduce(graph, SUM, powers, [axis])
