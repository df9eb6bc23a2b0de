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
from ptekit.backends.vulkan.ops.division import subtract_product
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.pooling import average_pool, map_along
from ptekit.backends.vulkan.ops.reduction import MEAN, SUM, reduce
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.transforms.rounded_floats import Exactness
from ptekit.exir_ext.verdict import require

_INEXACT = "the model rounds or compares its result, and a GPU's last digit would change the outcome"
_ALWAYS_INEXACT = (
    GELU,
    *(
        f"aten.{name}.default"
        for name in ("exp", "sin", "cos", "tanh", "sigmoid", "hardsigmoid", "hardswish")
    ),
)
# The table of logarithms has this many points from one power of two to the next, over all normal floats.
_POINTS_PER_OCTAVE = 16
_FIRST_POINT = -126 * _POINTS_PER_OCTAVE
_LAST_POINT = 128 * _POINTS_PER_OCTAVE - 1


def _corrected(estimate: Formula, correction: Formula) -> Operand:
    """Adds the correction, except where it is not finite: at infinities, and where a step overflowed."""
    return (abs(correction) < math.inf).choose(estimate + correction, estimate).value


def _quotient(builder: Builder, left: Term, right: Term) -> Operand:
    x = Formula.of(builder, left)
    # The reciprocal of a power of two is exact.
    if isinstance(right, int | float) and abs(math.frexp(right)[0]) == 0.5:
        return (x * (1 / right)).value
    y = Formula.of(builder, right)
    estimate = x / y
    return _corrected(estimate, subtract_product(x, estimate, y) / y)


def _root(builder: Builder, operand: Term) -> Operand:
    x = Formula.of(builder, operand)
    estimate = x.sqrt()
    return _corrected(estimate, subtract_product(x, estimate, estimate) / (estimate * 2.0))


def _logarithm(builder: Builder, operand: Operand, base: float = math.e) -> Operand:
    """Computes log(x) as log(c) + log(x / c), where c is the nearest point of a table.

    The table has log(c) to twice a float's precision, and the second term is so small that its error is lost.
    """
    x = Formula.of(builder, operand)
    is_normal = (x >= torch.finfo(torch.float32).tiny) & (x < math.inf)
    nearest = (x.log() * (_POINTS_PER_OCTAVE / math.log(2)) + (0.5 - _FIRST_POINT)).floor()
    row = is_normal.choose(nearest, 0.0).clamp(0.0, float(_LAST_POINT - _FIRST_POINT)).to(torch.int32)
    point, high, low = (
        Formula(builder, view(builder, index_select(builder, column, 0, row.value), operand.shape))
        for column in _table_of_logarithms(base)
    )
    ratio = (x - point) / (x + point)
    rest = (ratio * ratio).polynomial(2 / math.log(base), 2 / 3 / math.log(base)) * ratio
    return is_normal.choose(high + (low + rest), log(builder, operand, base)).value


@cache
def _table_of_logarithms(base: float) -> list[Weight]:
    """Returns the points, their logarithms in float32, and the rounding errors of those logarithms."""
    exponents = (step / _POINTS_PER_OCTAVE for step in range(_FIRST_POINT, _LAST_POINT + 1))
    points = torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32, device="cpu")
    logarithms = points.new_tensor(
        [math.log2(point) / math.log2(base) for point in points.tolist()], dtype=torch.float64
    )
    high = logarithms.float()
    return [Weight.of(column) for column in (points, high, (logarithms - high).float())]


def _unary(builder: Builder, kernel: str, x: Term, *settings: object) -> Operand:
    if kernel == "aten.sqrt.default":
        return _root(builder, x)
    if kernel == "aten.rsqrt.default":
        return _quotient(builder, 1, _root(builder, x))
    if kernel == "aten.log10.default":
        return _logarithm(builder, builder.cast(x, torch.float32), 10)
    if kernel in _ALWAYS_INEXACT:
        _allow_inexact(builder)
    return unary(builder, kernel, x, *settings)


def _reduction(builder: Builder, kernel: str, x: Operand, axes: Sequence[int]) -> Operand:
    """Computes a mean as one sum and one quotient, since a mean of means would be rounded twice."""
    if kernel != MEAN:
        return reduce(builder, kernel, x, axes)
    count = product(tuple(x.shape[axis] for axis in axes if x.rank))
    divisor = count if isinstance(count, int) else view(builder, as_tensor(builder, count), ())
    return _quotient(builder, reduce(builder, SUM, x, axes), divisor)


def _average_pool(builder: Builder, x: Operand, *settings: Any) -> Operand:
    """Computes the pool as a sum and one quotient, if all windows have the same divisor."""
    window, stride, padding, ceil_mode, counts_padding, divisor = settings
    if not divisor and (ceil_mode or (any(padding) and not counts_padding)):
        # The count differs from window to window.
        _allow_inexact(builder)
        return average_pool(builder, x, *settings)
    sums = average_pool(builder, x, window, stride, padding, ceil_mode, counts_padding, 1)
    return _quotient(builder, sums, divisor or window[0] * window[-1])


def _linear_map(builder: Builder, *args: Any) -> Operand:
    _allow_inexact(builder)
    return map_along(builder, *args)


def _allow_inexact(builder: Builder) -> None:
    """Lets an inexact step through, unless the result is required to be exact."""
    require(builder.sensitivity.exactness is not Exactness.REQUIRED, _INEXACT)


EXACT_STEPS: Overrides = {
    divide: _quotient,
    log: _logarithm,
    unary: _unary,
    reduce: _reduction,
    average_pool: _average_pool,
    map_along: _linear_map,
}
