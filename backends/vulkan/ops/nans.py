"""Steps that give NaN and infinity where eager does, for a model that goes on to test for them.

Sums, products and `where` pass them on by themselves. A GPU's `min`, `max` and `clamp` may drop a NaN, and
Vulkan leaves a function undefined outside its domain: one driver gives -88 for the logarithm of 0.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.ops.arithmetic import Term, log, minimum, unary
from ptekit.backends.vulkan.ops.builder import Builder, Overrides
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.pooling import LinearMap, impulse_responses, map_along, max_pool
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, SUM, reduce
from ptekit.exir_ext.graph.sizes import bound, product

# A position along an axis, and its weight in one result.
Tap = tuple[int, float]

_ALWAYS_RIGHT = ("aten.neg.default", "aten.abs.default")
_RIGHT_AT_INFINITY = ("aten.clamp.default", "aten.round.default")


def _is_number(x: Formula) -> Formula:
    return x <= x


def _with_special_values(
    x: Formula, result: Operand, eager: Callable[[torch.Tensor], torch.Tensor]
) -> Operand:
    """Corrects a function's result to eager's at the infinities, at NaN, and at zero if that is a pole."""
    probes = torch.tensor([math.inf, -math.inf, 0.0, -1.0], dtype=torch.float32, device="cpu")
    at_highest, at_lowest, at_zero, at_negative = eager(probes).tolist()
    fixed = (x >= math.inf).choose(at_highest, result)
    if math.isinf(at_zero):
        fixed = (x <= 0.0).choose(at_zero, fixed)
    if math.isnan(at_negative):
        return (x >= 0.0).choose(fixed, math.nan).value
    fixed = (x <= -math.inf).choose(at_lowest, fixed)
    return _is_number(x).choose(fixed, math.nan).value


def _unary(builder: Builder, kernel: str, operand: Term, *settings: object) -> Operand:
    result = unary(builder, kernel, operand, *settings)
    if kernel in _ALWAYS_RIGHT:
        return result
    x = Formula.of(builder, operand)
    if kernel in _RIGHT_AT_INFINITY:
        return _is_number(x).choose(result, math.nan).value
    record = KERNELS[kernel]
    return _with_special_values(x, result, lambda probes: record.reference(**record.bind(probes, *settings)))


def _logarithm(builder: Builder, x: Operand, base: float = math.e) -> Operand:
    return _with_special_values(Formula.of(builder, x), log(builder, x, base), torch.log)


def _minimum(builder: Builder, left: Term, right: Term) -> Operand:
    result = minimum(builder, left, right)
    if result.dtype != torch.float32:
        return result
    x = Formula.of(builder, left)
    y = Formula.of(builder, right)
    return ((x <= y) | (y <= x)).choose(result, math.nan).value


def _reduction(builder: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    result = reduce(builder, kernel, x, axes)
    if kernel in (SUM, MEAN):
        return result
    nans = _is_number(Formula(builder, x)).choose(0.0, 1.0)
    return (Formula(builder, reduce(builder, MAX, nans.value, axes)) > 0.0).choose(math.nan, result).value


def _max_pool(builder: Builder, operand: Operand, *settings: Any) -> Operand:
    """Restores NaN and -inf. The shader starts from the lowest finite float, so it never gives -inf."""
    x = Formula(builder, operand)
    # The kind is 0 for -inf, 1 for any other number, and 2 for NaN.
    kinds = _is_number(x).choose((x > -math.inf).choose(1.0, 0.0), 2.0)
    kind = Formula(builder, max_pool(builder, kinds.value, *settings))
    result = (kind < 1.0).choose(-math.inf, max_pool(builder, operand, *settings))
    return (kind > 1.0).choose(math.nan, result).value


def _linear_map(builder: Builder, x: Operand, axis: int, linear_map: LinearMap) -> Operand:
    """Gathers the taps of each result. A matmul over the whole axis would spread one NaN across all of it."""
    length = bound(x.shape[axis])
    weights, probes = (impulse_responses(linear_map, length, impulse).T for impulse in (1.0, math.inf))
    windows = list(map(_taps, weights, probes))
    longest = max(map(len, windows))
    taps = [tap for window in windows for tap in _padded_window(window, longest)]
    positions = Weight.of(torch.tensor([position for position, _ in taps], dtype=torch.int32))
    factors = Weight.of(torch.tensor([weight for _, weight in taps], dtype=torch.float32))
    rows = transpose(builder, x, axis, -1)
    terms = Formula(builder, index_select(builder, rows, -1, positions)) * factors
    by_window = view(builder, terms.value, (product(rows.shape[:-1]), len(windows), longest))
    sums = view(builder, reduce(builder, SUM, by_window, [-1]), (*rows.shape[:-1], len(windows)))
    return transpose(builder, sums, axis, -1)


def _taps(weights: torch.Tensor, probes: torch.Tensor) -> list[Tap]:
    """Returns the taps of one result, from its responses to impulses of 1 and of infinity.

    Where an infinity has become NaN, eager reads that position with a weight of 0.
    """
    zero_weighted = [(position, 0.0) for position in probes.isnan().nonzero().flatten().tolist()]
    nonzero = [(position, float(weights[position])) for position in weights.nonzero().flatten().tolist()]
    return zero_weighted + nonzero


def _padded_window(window: list[Tap], length: int) -> list[Tap]:
    """Pads a window by dividing its last tap, since a tap of weight 0 would turn an infinity into NaN."""
    position, weight = window[-1]
    copies = length - len(window) + 1
    return window[:-1] + [(position, weight / copies)] * copies


NAN_KEEPING_STEPS: Overrides = {
    unary: _unary,
    log: _logarithm,
    minimum: _minimum,
    reduce: _reduction,
    max_pool: _max_pool,
    map_along: _linear_map,
}
