"""Sorting, for short rows: an element's place is the count of those that come before it."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import counting
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Size, bound, product
from ptekit.exir_ext.verdict import Condition

_SHORT_ROWS = Condition("its rows are too long to compare each element with every other")


@lowers(aten.sort.default, aten.sort.stable, given=[_SHORT_ROWS])
def sort(graph: Builder, x: Operand, *settings: Any) -> list[Operand]:
    axis, descends = settings[-2:]
    return first_in_order(graph, x, x.shape[axis] if x.rank else 1, axis, descends)


@lowers(aten.topk.default, given=[_SHORT_ROWS])
def first_in_order(
    graph: Builder, x: Operand, count: Size, axis: int, descends: bool, *_: object
) -> list[Operand]:
    """Equal elements keep their order."""
    graph.keep_in_float32("it counts places")
    turned = transpose(graph, x, axis, -1)
    others, length = product(turned.shape[:-1]), turned.size(-1)
    _SHORT_ROWS.require(math.prod(x.bounds) * bound(length) <= graph.target.buffer_elements)
    rows = view(graph, graph.cast(turned, torch.int32) if x.dtype == torch.bool else turned, (others, length))
    own, other = (Formula(graph, view(graph, rows, (others, *shape))) for shape in ((1, length), (length, 1)))
    places = counting(graph, length, dtype=torch.float32)
    is_earlier = Formula(graph, view(graph, places, (length, 1))) < places
    ahead, not_behind = _exceeds(other, own) if descends else _exceeds(own, other)
    ranks = Formula(
        graph, reduce(graph, SUM, (ahead | (not_behind & is_earlier)).choose(1.0, 0.0).value, [1])
    )
    wanted = view(graph, counting(graph, count, dtype=torch.float32), (count, 1))
    offers = (1.0 - abs(ranks - wanted)).clamp(low=0.0) * places
    indices = graph.cast(view(graph, reduce(graph, MAX, offers.value, [2]), (others, count)), torch.int32)
    values = graph.cast(graph.call(GATHER, rows, 1, indices, False), graph.gpu_dtype(x.dtype))
    shape = (*turned.shape[:-1], count) if x.rank else ()
    return [transpose(graph, view(graph, each, shape), axis, -1) for each in (values, indices)]


def _exceeds(x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """Whether x is above y, and whether it is not below. For a model that cares, NaN is above all else."""
    if not x.graph.sensitivity.keeps_nans or x.value.dtype != torch.float32:
        return x > y, x >= y
    is_nan = ~(x <= x)
    return (x > y) | (is_nan & (y <= y)), (x >= y) | is_nan
