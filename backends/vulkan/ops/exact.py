"""Steps that give the nearest float, as eager's do, for results that the model goes on to round.

Vulkan lets a quotient, a root or a logarithm be a few units off in its last place, but not a sum or a
product. So the GPU's answer serves as an estimate, and sums and products correct it.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.pointwise import GELU
from ptekit.backends.vulkan.ops.arithmetic import Term, divide, log, unary
from ptekit.backends.vulkan.ops.builder import Builder, Overrides
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.division import less_product
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.pooling import average_pool, mix_along
from ptekit.backends.vulkan.ops.reduction import MEAN, SUM, reduce
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.transforms.rounded_floats import Exactness
from ptekit.exir_ext.verdict import require

_INEXACT = "the model rounds or compares its result, and a GPU's last digit would change the outcome"
_WITH_NO_EXACT_FORM = (
    GELU,
    *(
        f"aten.{name}.default"
        for name in ("exp", "sin", "cos", "tanh", "sigmoid", "hardsigmoid", "hardswish")
    ),
)
# A table of logarithms has so many points between one power of two and the next, over all normal floats.
_POINTS_PER_OCTAVE = 16
_FIRST_POINT = -126 * _POINTS_PER_OCTAVE
_LAST_POINT = 128 * _POINTS_PER_OCTAVE - 1


def _corrected(estimate: Formula, correction: Formula) -> Operand:
    """At infinities, and where a step has overflowed, there is no correction."""
    return (abs(correction) < math.inf).choose(estimate + correction, estimate).value


def _quotient(graph: Builder, left: Term, right: Term) -> Operand:
    x = Formula.of(graph, left)
    if isinstance(right, int | float) and abs(math.frexp(right)[0]) == 0.5:
        return (x * (1 / right)).value
    y = Formula.of(graph, right)
    estimate = x / y
    return _corrected(estimate, less_product(x, estimate, y) / y)


def _root(graph: Builder, operand: Term) -> Operand:
    x = Formula.of(graph, operand)
    estimate = x.sqrt()
    return _corrected(estimate, less_product(x, estimate, estimate) / (estimate * 2.0))


def _logarithm(graph: Builder, operand: Operand, base: float = math.e) -> Operand:
    """log(x) is log(c) + log(x / c), for the nearest point c of a table.

    The table has log(c) to twice a float's digits, and the rest is so small that its own error is lost.
    """
    x = Formula.of(graph, operand)
    is_normal = (x >= torch.finfo(torch.float32).tiny) & (x < math.inf)
    nearest = (x.log() * (_POINTS_PER_OCTAVE / math.log(2)) + (0.5 - _FIRST_POINT)).floor()
    place = is_normal.choose(nearest, 0.0).clamp(0.0, float(_LAST_POINT - _FIRST_POINT)).to(torch.int32)
    point, high, low = (
        Formula(graph, view(graph, index_select(graph, column, 0, place.value), operand.shape))
        for column in _table_of_logarithms(base)
    )
    ratio = (x - point) / (x + point)
    rest = (ratio * ratio).polynomial(2 / math.log(base), 2 / 3 / math.log(base)) * ratio
    return is_normal.choose(high + (low + rest), log(graph, operand, base)).value


@cache
def _table_of_logarithms(base: float) -> list[Weight]:
    """The points, their logarithms, and what those have lost by being rounded to float32."""
    exponents = (step / _POINTS_PER_OCTAVE for step in range(_FIRST_POINT, _LAST_POINT + 1))
    points = torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32, device="cpu")
    logarithms = points.new_tensor(
        [math.log2(point) / math.log2(base) for point in points.tolist()], dtype=torch.float64
    )
    high = logarithms.float()
    return [Weight.of(column) for column in (points, high, (logarithms - high).float())]


def _function(graph: Builder, kernel: str, x: Term, *settings: object) -> Operand:
    if kernel == "aten.sqrt.default":
        return _root(graph, x)
    if kernel == "aten.rsqrt.default":
        return _quotient(graph, 1, _root(graph, x))
    if kernel == "aten.log10.default":
        return _logarithm(graph, graph.cast(x, torch.float32), 10)
    if kernel in _WITH_NO_EXACT_FORM:
        _allow_inexact(graph)
    return unary(graph, kernel, x, *settings)


def _reduction(graph: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """A mean is one quotient, since a mean of means would be rounded twice."""
    if kernel != MEAN:
        return reduce(graph, kernel, x, axes)
    count = product(tuple(x.shape[axis] for axis in axes if x.rank))
    divisor = count if isinstance(count, int) else view(graph, as_tensor(graph, count), ())
    return _quotient(graph, reduce(graph, SUM, x, axes), divisor)


def _average_pool(
    graph: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Operand:
    def pooled(values: Operand, divisor: int | None) -> Operand:
        return average_pool(graph, values, window, stride, padding, ceil_mode, counts_padding, divisor)

    if not divisor and (ceil_mode or (any(padding) and not counts_padding)):
        # The count differs from window to window.
        _allow_inexact(graph)
        return pooled(x, divisor)
    return _quotient(graph, pooled(x, 1), divisor or window[0] * window[-1])


def _mix(graph: Builder, *args: Any) -> Operand:
    _allow_inexact(graph)
    return mix_along(graph, *args)


def _allow_inexact(graph: Builder) -> None:
    require(graph.sensitivity.exactness is not Exactness.REQUIRED, _INEXACT)


EXACT_STEPS: Overrides = {
    divide: _quotient,
    log: _logarithm,
    unary: _function,
    reduce: _reduction,
    average_pool: _average_pool,
    mix_along: _mix,
}
