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
from ptekit.backends.vulkan.ops.pooling import Mixer, max_pool, mix_along, responses_of
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, SUM, reduce
from ptekit.exir_ext.graph.sizes import bound, product

# A position along an axis, and its share in a result.
Tap = tuple[int, float]

_RIGHT_AS_THEY_ARE = ("aten.neg.default", "aten.abs.default")
_RIGHT_AT_INFINITY = ("aten.clamp.default", "aten.round.default")


def _is_number(x: Formula) -> Formula:
    return x <= x


def _with_special_values(
    x: Formula, result: Operand, eager: Callable[[torch.Tensor], torch.Tensor]
) -> Operand:
    """Gives the result of a function what eager makes of the infinities, of NaN and, at a pole, of zero."""
    probes = torch.tensor([math.inf, -math.inf, 0.0, -1.0], dtype=torch.float32, device="cpu")
    at_highest, at_lowest, at_zero, at_negative = eager(probes).tolist()
    fixed = (x >= math.inf).choose(at_highest, result)
    if math.isinf(at_zero):
        fixed = (x <= 0.0).choose(at_zero, fixed)
    if math.isnan(at_negative):
        return (x >= 0.0).choose(fixed, math.nan).value
    fixed = (x <= -math.inf).choose(at_lowest, fixed)
    return _is_number(x).choose(fixed, math.nan).value


def _function(graph: Builder, kernel: str, operand: Term, *settings: object) -> Operand:
    result = unary(graph, kernel, operand, *settings)
    if kernel in _RIGHT_AS_THEY_ARE:
        return result
    x = Formula.of(graph, operand)
    if kernel in _RIGHT_AT_INFINITY:
        return _is_number(x).choose(result, math.nan).value
    record = KERNELS[kernel]
    return _with_special_values(x, result, lambda probes: record.reference(**record.bind(probes, *settings)))


def _logarithm(graph: Builder, x: Operand, base: float = math.e) -> Operand:
    return _with_special_values(Formula.of(graph, x), log(graph, x, base), torch.log)


def _minimum(graph: Builder, left: Term, right: Term) -> Operand:
    result = minimum(graph, left, right)
    if result.dtype != torch.float32:
        return result
    x = Formula.of(graph, left)
    y = Formula.of(graph, right)
    return ((x <= y) | (y <= x)).choose(result, math.nan).value


def _reduction(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    result = reduce(graph, kernel, x, axes)
    if kernel in (SUM, MEAN):
        return result
    nans = _is_number(Formula(graph, x)).choose(0.0, 1.0)
    return (Formula(graph, reduce(graph, MAX, nans.value, axes)) > 0.0).choose(math.nan, result).value


def _max_pool(graph: Builder, operand: Operand, *settings: Any) -> Operand:
    """The shader also starts from the lowest float, so it never gives -inf."""
    x = Formula(graph, operand)
    # 0 for -inf, 1 for any other number, and 2 for NaN.
    kinds = _is_number(x).choose((x > -math.inf).choose(1.0, 0.0), 2.0)
    kind = Formula(graph, max_pool(graph, kinds.value, *settings))
    result = (kind < 1.0).choose(-math.inf, max_pool(graph, operand, *settings))
    return (kind > 1.0).choose(math.nan, result).value


def _mix(graph: Builder, x: Operand, axis: int, mixer: Mixer) -> Operand:
    """Gathers what each result reads. A product with the whole axis would spread one NaN over all of it."""
    length = bound(x.shape[axis])
    shares, probes = (responses_of(mixer, length, impulse).T for impulse in (1.0, math.inf))
    windows = list(map(_taps, shares, probes))
    longest = max(map(len, windows))
    taps = [tap for window in windows for tap in _lengthened(window, longest)]
    positions = Weight.of(torch.tensor([position for position, _ in taps], dtype=torch.int32))
    factors = Weight.of(torch.tensor([share for _, share in taps], dtype=torch.float32))
    rows = transpose(graph, x, axis, -1)
    terms = Formula(graph, index_select(graph, rows, -1, positions)) * factors
    by_window = view(graph, terms.value, (product(rows.shape[:-1]), len(windows), longest))
    sums = view(graph, reduce(graph, SUM, by_window, [-1]), (*rows.shape[:-1], len(windows)))
    return transpose(graph, sums, axis, -1)


def _taps(shares: torch.Tensor, probes: torch.Tensor) -> list[Tap]:
    """Of one result. Where an infinity has become NaN, eager also reads that position with a share of 0."""
    with_zero = [(position, 0.0) for position in probes.isnan().nonzero().flatten().tolist()]
    with_share = [(position, float(shares[position])) for position in shares.nonzero().flatten().tolist()]
    return with_zero + with_share


def _lengthened(window: list[Tap], length: int) -> list[Tap]:
    """The last tap is divided, since one more with a share of 0 would turn an infinity into NaN."""
    position, share = window[-1]
    copies = length - len(window) + 1
    return window[:-1] + [(position, share / copies)] * copies


NAN_KEEPING_STEPS: Overrides = {
    unary: _function,
    log: _logarithm,
    minimum: _minimum,
    reduce: _reduction,
    max_pool: _max_pool,
    mix_along: _mix,
}
