"""Powers and logarithms. The runtime's own `pow` is wrong at zero and for negative numbers."""

import math

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.arithmetic import Term, multiply, reciprocal, unary
from ptekit.backends.vulkan.ops.builder import MISPLACES_NANS, Builder
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import broadcast
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.verdict import Condition

_OF_FLOATS = Condition("integers are raised only to fixed powers from 0 to 64")
# An integer exponent up to this is lowered to multiplications.
_LARGEST_MULTIPLIED_EXPONENT = 64
# Within this distance of zero a series is exact to float32, while a GPU's `exp` and `log` have only a small
# absolute error.
_NEAR_ZERO = 0.25


@lowers(aten.pow.Tensor_Scalar, given=[_OF_FLOATS])
def fixed_power(builder: Builder, x: Operand, exponent: float, *, dtype: torch.dtype) -> Operand:
    x = builder.cast(x, dtype)
    if exponent in (0.5, -0.5):
        return unary(builder, "aten.sqrt.default" if exponent > 0 else "aten.rsqrt.default", x)
    lowest = -_LARGEST_MULTIPLIED_EXPONENT if dtype.is_floating_point else 0
    if exponent not in range(lowest, _LARGEST_MULTIPLIED_EXPONENT + 1):
        return power(builder, x, exponent, dtype=dtype)
    if exponent == 0:
        return broadcast(builder, builder.cast(1, dtype), x.shape)
    # Exponentiation by squaring, from the exponent's second highest bit down.
    result = x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = multiply(builder, result, result)
        if bit == "1":
            result = multiply(builder, result, x)
    return result if exponent > 0 else reciprocal(builder, result)


@lowers(aten.pow.Tensor_Tensor, aten.pow.Scalar, given=[_OF_FLOATS, MISPLACES_NANS])
def power(builder: Builder, base: Term, exponent: Term, *, dtype: torch.dtype) -> Operand:
    _OF_FLOATS.require(dtype == torch.float32)
    builder.keep_in_float32("a power magnifies the rounding of its exponent")
    x = Formula.of(builder, base)
    y = Formula.of(builder, exponent)
    if isinstance(base, int | float) and 0 < base < math.inf:
        return (y * math.log(base)).exp().value
    magnitude = x.equals(0.0).choose((y < 0.0).choose(math.inf, 0.0), (abs(x).log() * y).exp())
    if isinstance(exponent, float) and not exponent.is_integer():
        has_no_root = (x < 0.0) & (x > -math.inf) if builder.sensitivity.keeps_nans else x < 0.0
        return has_no_root.choose(math.nan, magnitude).value
    builder.may_misplace_nans()
    parity = y - (y * 0.5).floor() * 2.0
    sign = y.equals(y.floor()).choose(1.0 - parity * 2.0, math.nan)
    return y.equals(0.0).choose(1.0, (x < 0.0).choose(sign, 1.0) * magnitude).value


@lowers(aten.log1p.default)
def log1p(builder: Builder, operand: Operand) -> Operand:
    x = Formula.of(builder, operand)
    ratio = x / (x + 2.0)
    series = (ratio * ratio).polynomial(2.0, 2 / 3, 2 / 5, 2 / 7) * ratio
    return (abs(x) < _NEAR_ZERO).choose(series, (x + 1.0).log()).value


@lowers(aten.expm1.default)
def expm1(builder: Builder, operand: Operand) -> Operand:
    x = Formula.of(builder, operand)
    series = x.polynomial(*(1 / math.factorial(order) for order in range(1, 7))) * x
    return (abs(x) < _NEAR_ZERO).choose(series, x.exp() - 1.0).value
