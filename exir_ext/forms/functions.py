"""Decompositions of elementwise functions that stay accurate near zero and do not overflow early.

Those of `cdist` and `addbmm` are here too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MAX_PAIRS, decomposes

aten = torch.ops.aten

# The coefficients of the series of asin(x) / x in x². For x² up to 1/4, the next term is below 1e-8.
_ARCSINE_SERIES = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(10)]


def _as_float32(x: Tensor) -> Tensor:
    assert x.dtype != torch.float64 and not x.is_complex()
    return x.float()


def _signed_like(magnitude: Tensor, x: Tensor) -> Tensor:
    return magnitude.where(x >= 0, -magnitude)


@decomposes(aten.tan.default)
def _tan(x: Tensor) -> Tensor:
    return _as_float32(x).sin() / x.cos()


def _small_arcsine(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where |x| is at most 1/2, and an angle that is asin(|x|) there and acos(|x|) / 2 elsewhere."""
    magnitude = _as_float32(x).abs()
    is_small = magnitude <= 0.5
    reduced = magnitude.where(is_small, ((1 - magnitude) / 2).sqrt())
    series: Any = _ARCSINE_SERIES[-1]
    for coefficient in reversed(_ARCSINE_SERIES[:-1]):
        series = reduced * reduced * series + coefficient
    return is_small, series * reduced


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


@decomposes(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    half = (_as_float32(x).abs() - math.log(2)).exp()
    return half + 0.25 / half


@decomposes(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    tanh = _as_float32(x).tanh().where(x.abs() > 1, (x * 2).expm1() / ((x * 2).exp() + 1))
    return tanh * _cosh(x)


@decomposes(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    magnitude = _as_float32(x).abs()
    moderate = (magnitude + magnitude * magnitude / (1 + (1 + magnitude * magnitude).sqrt())).log1p()
    return _signed_like(moderate.where(magnitude < 1e9, magnitude.log() + math.log(2)), x)


@decomposes(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    return (_as_float32(x) - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()


@decomposes(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    return (_as_float32(x).log1p() - (-_as_float32(x)).log1p()) / 2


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


@decomposes(aten.addbmm.default)
def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return x.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)
