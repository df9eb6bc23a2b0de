"""Sums, means, extremes and softmax."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import SLICE
from ptekit.backends.vulkan.kernels.reduction import can_reduce
from ptekit.backends.vulkan.ops.arithmetic import add, divide, log, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import broadcast, pad, permute, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, bound, product
from ptekit.exir_ext.verdict import Condition, Refusal

_WHOLE_NUMBERS = Condition("only running sums of whole numbers are lowered")

MEAN, SUM, MAX = "aten.mean.dim", "aten.sum.dim_IntList", "aten.amax.default"
_KERNELS = {
    aten.sum.dim_IntList: SUM,
    aten.sum.default: SUM,
    aten.mean.dim: MEAN,
    aten.mean.default: MEAN,
    aten.amax.default: MAX,
    aten.amin.default: "aten.amin.default",
}


@lowers(*_KERNELS)
def reduction(
    graph: Builder, x: Operand, axes: object, *_: object, op: OpOverload, dtype: torch.dtype, shape: Shape
) -> Operand:
    # No axes means all of them. In the overloads that take none, the second argument is a dtype.
    chosen = axes if isinstance(axes, list) and axes else range(x.rank)
    x = graph.cast(x, dtype)
    summed = never_empty(graph, x, chosen) if _KERNELS[op] == SUM else x
    return view(graph, reduce(graph, _KERNELS[op], summed, chosen), shape)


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


@lowers(aten.cumsum.default, given=[_WHOLE_NUMBERS])
def running_sum(graph: Builder, x: Operand, axis: int, _: object, *, dtype: torch.dtype) -> Operand:
    """Adds x to itself, shifted by 1, 2, 4 and so on. Language models count positions in a mask this way."""
    _WHOLE_NUMBERS.require(dtype == torch.int32 and x.rank > 0)
    x, axis = graph.cast(x, torch.int32), axis % x.rank
    length = x.shape[axis]
    for step in range((bound(length) - 1).bit_length()):
        zeros = broadcast(graph, graph.cast(0, torch.int32), (*x.shape[:axis], 2**step, *x.shape[axis + 1 :]))
        x = add(graph, x, take(graph, graph.call("aten.cat.default", [zeros, x], axis), axis, 0, length))
    return x


def reduce(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Reduces axis by axis, keeping each as 1. A mean of means over equal counts is the mean."""
    left = sorted(axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1)
    no_dtype = [None] if "dtype" in KERNELS[kernel].parameters else []
    if 3 <= x.rank <= graph.target.texture_rank and left[-2:] == [x.rank - 2, x.rank - 1]:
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
