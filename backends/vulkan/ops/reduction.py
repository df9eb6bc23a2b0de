"""Sums, means, extremes and softmax."""

from collections.abc import Sequence

import torch

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import MAX_TEXTURE_RANK, Operand
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.reduction import can_reduce
from ptekit.backends.vulkan.ops.arithmetic import add, divide, log, subtract, unary
from ptekit.backends.vulkan.ops.movement import broadcast, permute, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.sizes import bound, product
from ptekit.exir_ext.verdict import require

MEAN, SUM, MAX = "aten.mean.dim", "aten.sum.dim_IntList", "aten.amax.default"
_REDUCTIONS = {
    "sum": SUM,
    "mean": MEAN,
    "amax": MAX,
    "amin": "aten.amin.default",
}


@lowers(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
@lowers(aten.sum.default, aten.mean.default)
def reduction(graph: Builder, x: Operand, axes: object, *_: object) -> Operand:
    kernel = _REDUCTIONS[aten_op(graph.node).overloadpacket.__name__]
    # No axes means all of them. In the overloads that take none, the second argument is a dtype.
    chosen = axes if isinstance(axes, list) and axes else range(x.rank)
    return view(graph, reduce(graph, kernel, graph.cast(x, graph.dtype), chosen), graph.result)


@lowers(aten.argmax.default, aten.argmin.default)
def position_of_extreme(graph: Builder, x: Operand, axis: int | None, _: bool) -> Operand:
    if axis is None or x.rank == 0:
        rows = view(graph, x, (product(x.shape),))
    else:
        rows = permute(graph, x, [*(other for other in range(x.rank) if other != axis % x.rank), axis])
    return view(graph, graph.call(str(aten_op(graph.node)), rows, rows.rank - 1, True), graph.result)


@lowers(aten.cumsum.default)
def running_sum(graph: Builder, x: Operand, axis: int, _: object) -> Operand:
    """Adds x to itself, shifted by 1, 2, 4 and so on. Language models count positions in a mask this way."""
    require(graph.dtype == torch.int32 and x.rank > 0, "only running sums of whole numbers are lowered")
    x, axis = graph.cast(x, torch.int32), axis % x.rank
    length = x.shape[axis]
    for step in range((bound(length) - 1).bit_length()):
        zeros = broadcast(graph, graph.cast(0, torch.int32), (*x.shape[:axis], 2**step, *x.shape[axis + 1 :]))
        x = add(graph, x, take(graph, graph.call("aten.cat.default", [zeros, x], axis), axis, 0, length))
    return x


def reduce(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Reduces axis by axis, keeping each as 1. A mean of means over equal counts is the mean."""
    left = sorted(axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1)
    no_dtype = [None] * (len(KERNELS[kernel].parameters) - 3)
    if 3 <= x.rank <= MAX_TEXTURE_RANK and left[-2:] == [x.rank - 2, x.rank - 1]:
        x, left = graph.call(kernel, x, left[-2:], True, *no_dtype), left[:-2]
    for axis in reversed(left):
        if can_reduce(x, axis):
            x = graph.call(kernel, x, [axis], True, *no_dtype)
        else:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            as_height = view(graph, x, (product(before), x.shape[axis], product(after)))
            x = view(graph, graph.call(kernel, as_height, [1], True, *no_dtype), (*before, 1, *after))
    return x


@lowers(aten.softmax.int, aten._softmax.default, aten.log_softmax.int, aten._log_softmax.default)
def softmax(graph: Builder, x: Operand, axis: int, _: object) -> Operand:
    """Composed, because the runtime's own shaders are wrong on rows that do not fill a work group,
    on rows masked with the lowest float, and on -inf.
    """
    shifted = subtract(graph, x, reduce(graph, MAX, x, [axis]))
    powers = unary(graph, "aten.exp.default", shifted)
    total = reduce(graph, SUM, powers, [axis])
    if "log" in aten_op(graph.node).__name__:
        return subtract(graph, shifted, log(graph, total))
    return divide(graph, powers, total)
