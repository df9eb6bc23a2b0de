"""Decompositions of the gamma function and its derivatives, of `erfc` and `erfinv`, and of `i0`.

The gamma functions shift their argument up by a recurrence, to where an asymptotic series is precise.
They take a negative argument to a positive one by reflection.
"""

import math

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import as_float32, decomposes, polynomial

aten = torch.ops.aten

_SHIFT = 6
# The Bernoulli numbers B₂, B₄ and so on, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
# Beyond this order, the series of `polygamma` would need a larger shift.
_HIGHEST_ORDER = 12
# The series of sin(πx) / x in x², for x up to 1/2. A GPU's own sine has too large an error near its zeros.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]
# The fit of log(erfc(x) / t) + x² in t = 2 / (2 + x), from Numerical Recipes. Its relative error is 1.2e-7.
_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
# Giles' fits of erfinv(x) / x, in w - 2.5 and in √w - 3, where w = -log(1 - x²).
_ERFINV_CENTRE = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
_ERFINV_TAILS = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)
# The series of i0(x) in x² / 16, and the asymptotic one of i0(x) √(2πx) / exp(x) in 1 / x. They meet at 8.
_BESSEL_SERIES = [4**n / math.factorial(n) ** 2 for n in range(17)]
_BESSEL_ASYMPTOTE = [math.comb(2 * n, n) ** 2 * math.factorial(n) / 32**n for n in range(10)]


def _sin_pi(x: Tensor) -> Tensor:
    return polynomial(x * x, _SINE_SERIES) * x


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x.floor() >= x)


@decomposes(aten.lgamma.default, needs_float32=True)
def _lgamma(x: Tensor) -> Tensor:
    x = as_float32(x)
    positive = (1 - x).where(x < 0, x)
    is_small = positive < _SHIFT
    factors = math.prod((positive + step for step in range(1, _SHIFT)), start=positive).where(is_small, 1.0)
    shifted = (positive + _SHIFT).where(is_small, positive)
    inverse = shifted.reciprocal()
    series = polynomial(inverse * inverse, [number / (n * (n - 1)) for n, number in _BERNOULLI.items()])
    stirling = (shifted - 0.5) * (shifted.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series * inverse
    result = stirling - factors.log()
    reflected = math.log(math.pi) - _sin_pi(x - x.round()).abs().log() - result
    return reflected.where(x < 0, result).masked_fill(_is_pole(x) | x.isinf(), math.inf)


@decomposes(aten.digamma.default, needs_float32=True)
def _digamma(x: Tensor) -> Tensor:
    x = as_float32(x)
    positive = (1 - x).where(x < 0, x)
    inverse = (positive + _SHIFT).reciprocal()
    series = polynomial(inverse * inverse, [number / n for n, number in _BERNOULLI.items()])
    result = (positive + _SHIFT).log() - inverse * (0.5 + series * inverse)
    for step in reversed(range(1, _SHIFT)):
        result = result - (positive + step).reciprocal()
    result = result - positive.reciprocal()
    offset = x - x.round()
    reflected = result - math.pi * _sin_pi(0.5 - offset.abs()) / _sin_pi(offset)
    return reflected.masked_fill(_is_pole(x), math.nan).where(x < 0, result.where(x < math.inf, x))


def _zeta(power: int, x: Tensor) -> Tensor:
    """Returns the sum of 1 / (x + k) ** power over all k from 0, by the Euler-Maclaurin formula."""
    shift = _SHIFT + power // 2
    inverse = (x + shift).reciprocal()
    corrections = [number * math.comb(power + n - 2, n - 1) / n for n, number in _BERNOULLI.items()]
    tail = 1 / (power - 1) + inverse * (0.5 + inverse * polynomial(inverse * inverse, corrections))
    terms = (x + torch.arange(shift).float()[:, None]).reciprocal() ** power
    return terms.sum(0) + tail * inverse ** (power - 1)


@decomposes(aten.polygamma.default, needs_float32=True)
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return _digamma(x)
    assert 0 < order <= _HIGHEST_ORDER
    flat = as_float32(x).reshape(-1)
    # For a negative x, the terms are summed apart on either side of zero.
    above = _zeta(order + 1, (flat - flat.floor()).where(flat < 0, flat))
    below = _zeta(order + 1, flat.ceil() - flat) - _zeta(order + 1, 1 - flat)
    sign = (-1) ** (order + 1)
    total = (above + sign * below).where(flat < 0, above).masked_fill(_is_pole(flat), math.inf)
    return (total * float(sign * math.factorial(order))).reshape(x.shape)


@decomposes(aten.erfc.default, needs_float32=True)
def _erfc(x: Tensor) -> Tensor:
    magnitude = as_float32(x).abs()
    ratio = 2 / (2 + magnitude)
    tail = ratio * (polynomial(ratio, _ERFC_FIT) - magnitude * magnitude).exp()
    return (2 - tail).where(x < 0, tail)


@decomposes(aten.erfinv.default, needs_float32=True)
def _erfinv(x: Tensor) -> Tensor:
    x = as_float32(x)
    spread = -((1 - x) * (1 + x)).log()
    tails = polynomial(spread.abs().sqrt() - 3, _ERFINV_TAILS)
    ratio = polynomial(spread - 2.5, _ERFINV_CENTRE).where(spread < 5, tails)
    return (ratio.where(x.abs() < 1, math.inf) * x).where(x.abs() <= 1, math.nan)


@decomposes(aten.i0.default, needs_float32=True)
def _i0(x: Tensor) -> Tensor:
    magnitude = as_float32(x).abs()
    growth = magnitude.exp() * (2 * math.pi * magnitude).rsqrt()
    large = growth * polynomial(magnitude.reciprocal(), _BESSEL_ASYMPTOTE)
    return polynomial(magnitude * magnitude / 16, _BESSEL_SERIES).where(magnitude < 8, large)
