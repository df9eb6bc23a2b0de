"""Decompositions of elementwise functions that stay accurate near zero and do not overflow early.

Those of `cdist`, `pdist` and `addbmm` are here too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MAX_PAIRS, as_float32, decomposes, polynomial

aten = torch.ops.aten

# The coefficients of the series of asin(x) / x in x². For x² up to 1/4, the next term is below 1e-8.
_ARCSINE_SERIES = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(10)]
# The same for atan(x) / x, up to x = tan(π/8).
_ARCTANGENT_SERIES = [(-1) ** n / (2 * n + 1) for n in range(9)]


def _signed_like(magnitude: Tensor, x: Tensor) -> Tensor:
    return magnitude.where(x >= 0, -magnitude)


@decomposes(aten.tan.default)
def _tan(x: Tensor) -> Tensor:
    return as_float32(x).sin() / x.cos()


def _small_arcsine(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where |x| is at most 1/2, and an angle that is asin(|x|) there and acos(|x|) / 2 elsewhere."""
    magnitude = as_float32(x).abs()
    is_small = magnitude <= 0.5
    reduced = magnitude.where(is_small, ((1 - magnitude) / 2).sqrt())
    return is_small, polynomial(reduced * reduced, _ARCSINE_SERIES) * reduced


@decomposes(aten.asin.default)
def _asin(x: Tensor) -> Tensor:
    is_small, angle = _small_arcsine(x)
    return _signed_like(angle.where(is_small, math.pi / 2 - 2 * angle), x)


@decomposes(aten.acos.default)
def _acos(x: Tensor) -> Tensor:
    is_small, angle = _small_arcsine(x)
    near_zero = math.pi / 2 - _signed_like(angle, x)
    near_one = (2 * angle).where(x > 0, math.pi - 2 * angle)
    return near_zero.where(is_small, near_one)


def _angle_in_quadrant(up: Tensor, across: Tensor) -> Tensor:
    """Returns the arctangent of `up / across`, where neither is negative, from a series near 0 or π/4."""
    is_steep = up > across
    slope = across.where(is_steep, up) / up.where(is_steep, across)
    # This also covers two zeros and two infinities.
    slope = slope.where(up != across, torch.where(up > 0, 1.0, 0.0))
    is_small = slope < math.tan(math.pi / 8)
    reduced = slope.where(is_small, (slope - 1) / (slope + 1))
    series = polynomial(reduced * reduced, _ARCTANGENT_SERIES) * reduced
    angle = series.where(is_small, series + math.pi / 4)
    return (math.pi / 2 - angle).where(is_steep, angle)


@decomposes(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = map(as_float32, (y, x))
    angle = _angle_in_quadrant(y.abs(), x.abs())
    return _copysign((math.pi - angle).where(_signbit(x), angle), y)


@decomposes(aten.angle.default)
def _angle_of_real(x: Tensor) -> Tensor:
    return torch.where(as_float32(x) < 0, math.pi, 0.0).where(x == x, math.nan)


@decomposes(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    half = (as_float32(x).abs() - math.log(2)).exp()
    return half + 0.25 / half


@decomposes(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    tanh = as_float32(x).tanh().where(x.abs() > 1, (x * 2).expm1() / ((x * 2).exp() + 1))
    return tanh * _cosh(x)


@decomposes(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    magnitude = as_float32(x).abs()
    moderate = (magnitude + magnitude * magnitude / (1 + (1 + magnitude * magnitude).sqrt())).log1p()
    return _signed_like(moderate.where(magnitude < 1e9, magnitude.log() + math.log(2)), x)


@decomposes(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    return (as_float32(x) - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()


@decomposes(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    return (as_float32(x).log1p() - (-as_float32(x)).log1p()) / 2


@decomposes(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@decomposes(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    larger = x.abs().maximum(y.abs())
    smaller = x.abs().minimum(y.abs())
    length = larger * (1 + (smaller / larger) ** 2).sqrt()
    return length.where((larger != 0) & ~larger.isinf(), larger)


@decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    # The reciprocal tells -0.0 from 0.0.
    return (x < 0) | (x.reciprocal() < 0)


@decomposes(aten.copysign.Tensor)
def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return (-x.abs()).where(_signbit(y), x.abs())


@decomposes(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    assert x.dtype in (torch.float32, torch.float64)
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@decomposes(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return x.where((x >= y) | y.isnan(), y)


@decomposes(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return x.where((x <= y) | y.isnan(), y)


@decomposes(aten._cdist_forward.default)
def _distances(x: Tensor, y: Tensor, power: float, _: Any = None) -> Tensor:
    assert x.numel() * y.shape[-2] <= MAX_PAIRS
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), power, -1)


@decomposes(aten._pdist_forward.default)
def _distances_between_rows(x: Tensor, power: float = 2) -> Tensor:
    assert isinstance(x.shape[0], int) and x.numel() * x.shape[0] <= MAX_PAIRS
    one, other = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.linalg.vector_norm(x.index_select(0, one) - x.index_select(0, other), power, -1)


@decomposes(aten.addbmm.default)
def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return x.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)
