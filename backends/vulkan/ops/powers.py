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

_OF_FLOATS = Condition("whole numbers are raised only to fixed powers from 0 to 64")
_MOST_BY_PRODUCTS = 64
# Within this of zero, a series is exact to float32, and a GPU's `exp` and `log` are so only absolutely.
_NEAR_ZERO = 0.25


@lowers(aten.pow.Tensor_Scalar, given=[_OF_FLOATS])
def fixed_power(graph: Builder, x: Operand, exponent: float, *, dtype: torch.dtype) -> Operand:
    x = graph.cast(x, dtype)
    if exponent in (0.5, -0.5):
        return unary(graph, "aten.sqrt.default" if exponent > 0 else "aten.rsqrt.default", x)
    if exponent not in range(-_MOST_BY_PRODUCTS * dtype.is_floating_point, _MOST_BY_PRODUCTS + 1):
        return power(graph, x, exponent, dtype=dtype)
    if exponent == 0:
        return broadcast(graph, graph.cast(1, dtype), x.shape)
    result = x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = multiply(graph, result, result)
        result = multiply(graph, result, x) if bit == "1" else result
    return result if exponent > 0 else reciprocal(graph, result)


@lowers(aten.pow.Tensor_Tensor, aten.pow.Scalar, given=[_OF_FLOATS, MISPLACES_NANS])
def power(graph: Builder, base: Term, exponent: Term, *, dtype: torch.dtype) -> Operand:
    _OF_FLOATS.require(dtype == torch.float32)
    graph.keep_in_float32("a power magnifies the rounding of its exponent")
    x, y = Formula.of(graph, base), Formula.of(graph, exponent)
    if isinstance(base, int | float) and 0 < base < math.inf:
        return (y * math.log(base)).exp().value
    size = x.equals(0.0).choose((y < 0.0).choose(math.inf, 0.0), (abs(x).log() * y).exp())
    if isinstance(exponent, float) and not exponent.is_integer():
        has_no_root = (x < 0.0) & (x > -math.inf) if graph.sensitivity.keeps_nans else x < 0.0
        return has_no_root.choose(math.nan, size).value
    graph.may_misplace_nans()
    parity = y - (y * 0.5).floor() * 2.0
    sign = y.equals(y.floor()).choose(1.0 - parity * 2.0, math.nan)
    return y.equals(0.0).choose(1.0, (x < 0.0).choose(sign, 1.0) * size).value


@lowers(aten.log1p.default)
def log1p(graph: Builder, operand: Operand) -> Operand:
    x = Formula.of(graph, operand)
    ratio = x / (x + 2.0)
    series = (ratio * ratio).polynomial(2.0, 2 / 3, 2 / 5, 2 / 7) * ratio
    return (abs(x) < _NEAR_ZERO).choose(series, (x + 1.0).log()).value


@lowers(aten.expm1.default)
def expm1(graph: Builder, operand: Operand) -> Operand:
    x = Formula.of(graph, operand)
    series = x.polynomial(*(1 / math.factorial(order) for order in range(1, 7))) * x
    return (abs(x) < _NEAR_ZERO).choose(series, x.exp() - 1.0).value
