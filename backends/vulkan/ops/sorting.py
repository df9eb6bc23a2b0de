"""`sort` and `topk`. An element's rank is the number of elements that come before it."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import pad, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Size, bound, product
from ptekit.exir_ext.verdict import Condition

_SHORT_ROWS = Condition("its rows are too long to compare each element with every other")
_MIN = "aten.amin.default"
# A long row is cut into groups that are large enough for this many elements to be ranked at a time.
_LEAST_RANKED = 512
# With more comparisons than this in all, the CPU's partial sort is far quicker.
_MOST_PAIRS = 2**25
# Positions are computed in floats, which must hold them exactly, with their padding.
_LONGEST_ROW = 2**23
_GROUPS_IN_A_LAYER = 1024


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
    numbers = builder.cast(transposed, torch.int32) if x.dtype == torch.bool else transposed
    rows = view(builder, numbers, (row_count, length))
    if math.prod(rows.bounds) * bound(length) <= builder.target.buffer_elements:
        chosen = _by_ranks(builder, rows, iota(builder, length, dtype=torch.float32), count, descends)
    else:
        chosen = _by_groups(builder, rows, bound(count), descends, _group_size(builder, rows, count))
    indices = builder.cast(chosen, torch.int32)
    values = builder.cast(builder.call(GATHER, rows, 1, indices, False), builder.gpu_dtype(x.dtype))
    shape = (*transposed.shape[:-1], count) if x.rank else ()
    return [transpose(builder, view(builder, result, shape), axis, -1) for result in (values, indices)]


def _by_ranks(builder: Builder, rows: Operand, positions: Operand, count: Size, descends: bool) -> Operand:
    """Returns the positions of each row's first `count` elements in sorted order, as floats.

    `positions` has one for each element, or one row for all. Among equals, the lowest comes first.
    """
    row_count, length = rows.shape
    leading = positions.shape[:-1]
    own_position = view(builder, positions, (*leading, 1, length)) if leading else positions

    # Each element, along the last axis, is compared with each other one, along the middle axis.
    element = Formula(builder, view(builder, rows, (row_count, 1, length)))
    other = Formula(builder, view(builder, rows, (row_count, length, 1)))
    is_earlier = Formula(builder, view(builder, positions, (*leading, length, 1))) < own_position
    ahead, not_behind = _exceeds(other, element) if descends else _exceeds(element, other)
    comes_before = (ahead | (not_behind & is_earlier)).choose(1.0, 0.0)
    ranks = Formula(builder, reduce(builder, SUM, comes_before.value, [1]))

    # For each wanted rank, only the element that has it contributes its position. The others give 0.
    wanted = view(builder, iota(builder, count, dtype=torch.float32), (count, 1))
    candidates = (1.0 - abs(ranks - wanted)).clamp(low=0.0) * own_position
    return view(builder, reduce(builder, MAX, candidates.value, [2]), (row_count, count))


def _group_size(builder: Builder, rows: Operand, count: Size) -> int:
    """Returns the size of the groups in which long rows are searched, or refuses them."""
    _SHORT_ROWS.require(isinstance(count, int) and rows.dtype == torch.float32)
    builder.may_misplace_nans()
    row_count, length = rows.bounds
    most_ranked = math.isqrt(builder.target.buffer_elements // row_count)
    size = min(most_ranked, max(_LEAST_RANKED, 4 * bound(count))) // bound(count)
    _SHORT_ROWS.require(size >= 2 and length < _LONGEST_ROW)
    levels = math.log(length / bound(count), size)
    _SHORT_ROWS.require(levels * row_count * (bound(count) * size) ** 2 <= _MOST_PAIRS)
    return size


def _by_groups(builder: Builder, rows: Operand, count: int, descends: bool, size: int) -> Operand:
    """Returns what `_by_ranks` does, for rows that are too long for it.

    The best `count` elements lie in the `count` groups of neighbours whose own best are best. So those groups
    are found first, in a row that is `size` times shorter, and only their elements are ranked.
    """
    row_count = rows.shape[0]
    length = rows.bounds[1]
    is_short = length <= count * size
    group_count = math.ceil(length / size)
    # The groups are laid out in two axes, so that they fit a texture.
    layers = math.ceil(group_count / _GROUPS_IN_A_LAYER)
    height = math.ceil(group_count / layers)
    rows = _padded(builder, rows, length if is_short else layers * height * size, descends)
    if is_short:
        return _by_ranks(builder, rows, iota(builder, length, dtype=torch.float32), count, descends)

    groups = view(builder, rows, (row_count * layers, height, size))
    best = view(
        builder, reduce(builder, MAX if descends else _MIN, groups, [2]), (row_count, layers * height)
    )
    best_groups = view(builder, _by_groups(builder, best, count, descends, size), (row_count, count, 1))
    members = Formula(builder, best_groups) * float(size) + iota(builder, size, dtype=torch.float32)
    positions = view(builder, members.value, (row_count, count * size))
    elements = builder.call(GATHER, rows, 1, builder.cast(positions, torch.int32), False)
    return _by_ranks(builder, elements, positions, count, descends)


def _padded(builder: Builder, rows: Operand, length: int, descends: bool) -> Operand:
    """Pads rows to a fixed length, with elements that sort last."""
    last = -math.inf if descends else math.inf
    if isinstance(rows.shape[1], int):
        return pad(builder, rows, [0, length - rows.shape[1]], last)
    return take(builder, pad(builder, rows, [0, length], last), 1, 0, length)


def _exceeds(x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """Returns `x > y` and `x >= y`. If the model tests for NaN, NaN counts as above all else."""
    if not x.builder.sensitivity.keeps_nans or x.value.dtype != torch.float32:
        return x > y, x >= y
    is_nan = ~(x <= x)
    return (x > y) | (is_nan & (y <= y)), (x >= y) | is_nan
