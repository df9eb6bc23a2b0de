"""Functions of elements, in forms that keep their digits near zero and do not overflow early."""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MOST_PAIRS, form_of

aten = torch.ops.aten

# Of asin(x) / x, in x². Up to 1/4, the next term is below 1e-8.
_ARCSINE = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(10)]


def _floats(x: Tensor) -> Tensor:
    assert x.dtype != torch.float64 and not x.is_complex()
    return x.float()


def _signed_like(size: Tensor, x: Tensor) -> Tensor:
    return size.where(x >= 0, -size)


@form_of(aten.tan.default)
def _tan(x: Tensor) -> Tensor:
    return _floats(x).sin() / x.cos()


def _small_arcsine(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether |x| is up to 1/2. Then its arcsine if it is, and otherwise half its arccosine."""
    size = _floats(x).abs()
    near = size.where(is_small := size <= 0.5, ((1 - size) / 2).sqrt())
    total: Any = _ARCSINE[-1]
    for coefficient in reversed(_ARCSINE[:-1]):
        total = near * near * total + coefficient
    return is_small, total * near


@form_of(aten.asin.default)
def _asin(x: Tensor) -> Tensor:
    is_small, angle = _small_arcsine(x)
    return _signed_like(angle.where(is_small, math.pi / 2 - 2 * angle), x)


@form_of(aten.acos.default)
def _acos(x: Tensor) -> Tensor:
    is_small, angle = _small_arcsine(x)
    return (math.pi / 2 - _signed_like(angle, x)).where(
        is_small, (2 * angle).where(x > 0, math.pi - 2 * angle)
    )


@form_of(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    half = (_floats(x).abs() - math.log(2)).exp()
    return half + 0.25 / half


@form_of(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    return _floats(x).tanh().where(x.abs() > 1, (x * 2).expm1() / ((x * 2).exp() + 1)) * _cosh(x)


@form_of(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    size = _floats(x).abs()
    plain = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return _signed_like(plain.where(size < 1e9, size.log() + math.log(2)), x)


@form_of(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    return (_floats(x) - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()


@form_of(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    return (_floats(x).log1p() - (-_floats(x)).log1p()) / 2


@form_of(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@form_of(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    larger, smaller = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    return (larger * (1 + (smaller / larger) ** 2).sqrt()).where((larger != 0) & ~larger.isinf(), larger)


@form_of(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)


@form_of(aten.copysign.Tensor)
def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return (-x.abs()).where(_signbit(y), x.abs())


@form_of(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    assert x.dtype in (torch.float32, torch.float64)
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@form_of(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return x.where((x >= y) | y.isnan(), y)


@form_of(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return x.where((x <= y) | y.isnan(), y)


@form_of(aten._cdist_forward.default)
def _distances(x: Tensor, y: Tensor, power: float, _: Any = None) -> Tensor:
    assert x.numel() * y.shape[-2] <= MOST_PAIRS
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), power, -1)


@form_of(aten.addbmm.default)
def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return x.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)
