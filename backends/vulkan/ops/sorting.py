"""`sort` and `topk`, for short rows. An element's rank is the number of elements that come before it."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Size, bound, product
from ptekit.exir_ext.verdict import Condition

_SHORT_ROWS = Condition("its rows are too long to compare each element with every other")


@lowers(aten.sort.default, aten.sort.stable, given=[_SHORT_ROWS])
def sort(builder: Builder, x: Operand, *settings: Any) -> list[Operand]:
    axis, descends = settings[-2:]
    return top_k(builder, x, x.shape[axis] if x.rank else 1, axis, descends)


@lowers(aten.topk.default, given=[_SHORT_ROWS])
def top_k(builder: Builder, x: Operand, count: Size, axis: int, descends: bool, *_: object) -> list[Operand]:
    """Returns the first `count` values in sorted order, and their indices. The sort is stable."""
    builder.keep_in_float32("it computes indices in floats")
    transposed = transpose(builder, x, axis, -1)
    row_count = product(transposed.shape[:-1])
    length = transposed.size(-1)
    _SHORT_ROWS.require(math.prod(x.bounds) * bound(length) <= builder.target.buffer_elements)
    numbers = builder.cast(transposed, torch.int32) if x.dtype == torch.bool else transposed
    rows = view(builder, numbers, (row_count, length))

    # Each element, along the last axis, is compared with each other one, along the middle axis.
    element = Formula(builder, view(builder, rows, (row_count, 1, length)))
    other = Formula(builder, view(builder, rows, (row_count, length, 1)))
    positions = iota(builder, length, dtype=torch.float32)
    is_earlier = Formula(builder, view(builder, positions, (length, 1))) < positions
    ahead, not_behind = _exceeds(other, element) if descends else _exceeds(element, other)
    comes_before = (ahead | (not_behind & is_earlier)).choose(1.0, 0.0)
    ranks = Formula(builder, reduce(builder, SUM, comes_before.value, [1]))

    # For each wanted rank, only the element that has it contributes its position. The others give 0.
    wanted = view(builder, iota(builder, count, dtype=torch.float32), (count, 1))
    candidates = (1.0 - abs(ranks - wanted)).clamp(low=0.0) * positions
    chosen = view(builder, reduce(builder, MAX, candidates.value, [2]), (row_count, count))
    indices = builder.cast(chosen, torch.int32)
    values = builder.cast(builder.call(GATHER, rows, 1, indices, False), builder.gpu_dtype(x.dtype))
    shape = (*transposed.shape[:-1], count) if x.rank else ()
    return [transpose(builder, view(builder, result, shape), axis, -1) for result in (values, indices)]


def _exceeds(x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """Returns `x > y` and `x >= y`. If the model tests for NaN, NaN counts as above all else."""
    if not x.builder.sensitivity.keeps_nans or x.value.dtype != torch.float32:
        return x > y, x >= y
    is_nan = ~(x <= x)
    return (x > y) | (is_nan & (y <= y)), (x >= y) | is_nan
