"""The discrete Fourier transform along the last axis, as matmuls.

A short transform is one matrix. A longer one is factored, after Cooley and Tukey, into transforms that are
short. A length with a large prime factor, or a dynamic one, becomes a convolution, after Bluestein, which is
computed by factored transforms of a convenient length. So the constants grow linearly with the length.
"""

import math
from collections.abc import Callable
from functools import partial

import sympy
import torch

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.expressions import Expression, Length, Site, as_tensor, bound_of
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.spectra.parts import Complex, Signal, product, real_part

# The sign of the exponent.
FORWARD = -1
INVERSE = 1
LONGEST_TRANSFORM = 2**20
# A transform is one matrix if that is no larger than a real transform's of 512 points.
_LARGEST_MATRIX = 512 * 257
_LARGEST_FACTOR = math.isqrt(_LARGEST_MATRIX)
# A factored transform has as few stages as keep its factors near this or below.
_PREFERRED_FACTOR = 256
# A digit in this base, times a number below twice the longest transform, is far from overflowing 32 bits.
_DIGIT_BASE = 256
# The series of cos(x) and of sin(x) / x in x², and how many of their terms each dtype needs up to π/2.
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(11)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]
_SERIES_TERMS = {torch.float32: 7, torch.float64: 11}


def dft(x: Signal, length: Length, sign: int, outputs: Length) -> Complex:
    """Returns the first `outputs` values of the unscaled transform of `x`, cut or padded to `length`."""
    if bound_of(length) > LONGEST_TRANSFORM:
        raise PtekitError(
            f"{describe(real_part(x).site.origin)} has up to {bound_of(length):,} points, and the longest "
            f"Fourier transform has {LONGEST_TRANSFORM:,}. Transform the signal in frames, as stft does"
        )
    x = x.resize(-1, min(bound_of(x.size(-1)), bound_of(length)))
    result = _transform(x, length, sign, bound_of(outputs))
    if isinstance(x, Expression) and not _is_direct(x, length, bound_of(outputs)):
        result = _with_real_ends(result, length)
    return result.slice(-1, 0, outputs)


def _is_direct(x: Signal, length: Length, outputs: int) -> bool:
    return isinstance(length, int) and bound_of(x.size(-1)) * outputs <= _LARGEST_MATRIX


def _transform(x: Signal, length: Length, sign: int, outputs: int) -> Complex:
    """Transforms a last axis of static size, which stands for a signal that goes on with zeros."""
    if not isinstance(length, int):
        return _by_convolution(x, length, sign, outputs)
    if _is_direct(x, length, outputs):
        matrix = _complex_table(x, _roots, outputs, bound_of(x.size(-1)), length, sign)
        return product(partial(real_part(x).site.call, aten.linear.default), x, matrix)
    if max(sympy.primefactors(length)) > _LARGEST_FACTOR:
        return _by_convolution(x, length, sign, outputs)
    return _by_factors(x, length, sign, outputs)


def _by_factors(x: Signal, length: int, sign: int, outputs: int) -> Complex:
    """Writes the signal as a matrix, and transforms its columns, and then its rows, with twiddles between."""
    height = _first_factor(length)
    width = length // height
    batch = x.sizes(-1)
    filled_rows = math.ceil(bound_of(x.size(-1)) / width)
    columns = x.resize(-1, filled_rows * width).reshape(-1, filled_rows, width).transpose(1, 2)
    twiddled = _transform(columns, height, sign, height) * _complex_table(
        x, _roots, width, height, length, sign
    )
    wanted_columns = math.ceil(outputs / height)
    rows = _transform(twiddled.transpose(1, 2), width, sign, wanted_columns)
    return rows.transpose(1, 2).reshape(*batch, wanted_columns * height).slice(-1, 0, outputs)


def _first_factor(length: int) -> int:
    stages = max(math.ceil(math.log2(length) / math.log2(_PREFERRED_FACTOR)), 2)
    factors = (factor for factor in sympy.divisors(length) if 1 < factor <= _LARGEST_FACTOR)
    return min(factors, key=lambda factor: abs(math.log(factor) - math.log(length) / stages))


def _by_convolution(x: Signal, length: Length, sign: int, outputs: int) -> Complex:
    """Uses 2jk = j² + k² - (k - j)², by which the transform is a convolution between two chirps."""
    site = real_part(x).site
    inputs = bound_of(x.size(-1))
    count = max(inputs, outputs)
    if isinstance(length, int):
        chirp = _complex_table(x, _fixed_chirp, count, length, sign)
    else:
        chirp = _dynamic_chirp(count, length, sign, real_part(x).dtype)
    distances = site.constant(torch.arange(1 - inputs, outputs).abs().int()).to(torch.int64)
    kernel = chirp.conj().map(lambda part: part.apply(aten.index_select.default, 0, distances))
    period = _convenient_length(inputs + outputs - 1)
    response = _transform(kernel, period, FORWARD, period) * (1 / period)
    spectrum = _transform(x * chirp.slice(0, 0, inputs), period, FORWARD, period)
    convolved = _transform(spectrum * response, period, INVERSE, inputs + outputs - 1)
    return convolved.slice(-1, inputs - 1) * chirp.slice(0, 0, outputs)


def _convenient_length(least: int) -> int:
    """Returns the first length from `least` on that is a power of two times a number below 8."""
    unit = 2 ** max(least.bit_length() - 3, 0)
    return math.ceil(least / unit) * unit


def _dynamic_chirp(count: int, length: Expression, sign: int, dtype: torch.dtype) -> Complex:
    """Computes exp(±iπk²/n) for k below n, and 0 from there on. The squares are reduced exactly."""
    site = length.site
    points = as_tensor(length)
    period = points * 2
    positions = torch.arange(count)
    if count**2 < 2**31:
        squares = site.constant(positions**2) % period
    else:
        # This is long multiplication, with a remainder after each digit.
        factor = site.constant(positions)
        squares = factor * site.constant(positions // _DIGIT_BASE**2) % period
        for place in (_DIGIT_BASE, 1):
            digits = site.constant(positions // place % _DIGIT_BASE)
            squares = (squares * _DIGIT_BASE + factor * digits) % period
    # The angle is moved back by half a turn, which negates, so that its half is within a quarter turn of 0.
    half_angles = (squares - points).to(dtype) / points.to(dtype) * (sign * math.pi / 2)
    # A GPU's own sine and cosine may be off by 5e-4.
    squared = half_angles * half_angles
    terms = _SERIES_TERMS[dtype]
    root = Complex(squared.polynomial(_COSINE[:terms]), squared.polynomial(_SINE[:terms]) * half_angles)
    is_inside = site.constant(positions).apply(aten.lt.Tensor, points)
    return root * root * -is_inside.to(dtype)


def _with_real_ends(spectrum: Complex, length: Length) -> Complex:
    """Makes a real signal's first and middle bins exactly real, or rounding would decide between ±π."""
    site = spectrum.real.site
    doubled = 2 * torch.arange(bound_of(spectrum.size(-1)))
    if isinstance(length, int):
        is_real = site.constant(doubled % length == 0)
    else:
        points = as_tensor(length)
        is_real = (site.constant(doubled) % points).apply(aten.eq.Scalar, 0)
    return Complex(spectrum.real, spectrum.imag.apply(aten.masked_fill.Scalar, is_real, 0.0))


def _complex_table(like: Signal, make: Callable[..., torch.Tensor], *settings: int) -> Complex:
    """Returns the constant that `make` computes, in the precision of a signal."""
    site: Site = real_part(like).site
    dtype = real_part(like).dtype
    return Complex(*(site.table(_part_of_table, part, dtype, make, *settings) for part in ("real", "imag")))


def _part_of_table(
    part: str, dtype: torch.dtype, make: Callable[..., torch.Tensor], *settings: int
) -> torch.Tensor:
    return getattr(make(*settings), part).to(dtype)


def _roots(rows: int, columns: int, length: int, sign: int) -> torch.Tensor:
    """Returns the matrix of exp(±2πijk/n)."""
    return _unit_circle(sign * torch.arange(rows).outer(torch.arange(columns)), length)


def _fixed_chirp(count: int, length: int, sign: int) -> torch.Tensor:
    return _unit_circle(sign * torch.arange(count) ** 2, 2 * length)


def _unit_circle(steps: torch.Tensor, period: int) -> torch.Tensor:
    """Returns exp(2πi·steps/period), with exact zeros on the axes."""
    steps = steps % period
    angles = steps.double() * (2 * math.pi / period)
    cosines = angles.cos().masked_fill(4 * steps % (2 * period) == period, 0)
    sines = angles.sin().masked_fill(2 * steps % period == 0, 0)
    return torch.complex(cosines, sines)
