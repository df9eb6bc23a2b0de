"""Rules for the functions of `torch.fft`, each as one transform along one axis after another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.graph.expressions import Expression, Length, Site, as_tensor, bound_of
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.roles import Role, assign_role
from ptekit.exir_ext.spectra.dft import FORWARD, INVERSE, dft
from ptekit.exir_ext.spectra.parts import Complex, Signal, each_part, real_part
from ptekit.exir_ext.spectra.table import in_parts

# A transform along the last axis takes the signal, its length, the exponent's sign, and the power of the
# length by which the result is divided.
AlongLastAxis = Callable[[Any, Length, int, float], Signal]


def full_spectrum(x: Signal, length: Length, sign: int, power: float) -> Signal:
    return _scaled(dft(x, length, sign, length), length, power)


def half_spectrum(x: Expression, length: Length, sign: int, power: float) -> Signal:
    return _scaled(dft(x, length, sign, length // 2 + 1), length, power)


def from_half_spectrum(half: Signal, length: Length, sign: int, power: float) -> Signal:
    """Returns the real transform of a Hermitian spectrum, in which all but the end bins stand for two."""
    site = real_part(half).site
    dtype = real_part(half).dtype
    bins = min(bound_of(half.size(-1)), bound_of(length) // 2 + 1)
    doubled = 2 * torch.arange(bins)
    # This has a 1 for the first bin, and a 2 for the others.
    most = (doubled + 1).clamp(max=2).to(dtype)
    if isinstance(length, int):
        counts = site.constant(most.masked_fill(doubled == length, 1) / length**power)
    else:
        remaining = (as_tensor(length) - site.constant(doubled - 1)).to(dtype).apply(aten.relu.default)
        counts = real_part(_scaled(remaining.apply(aten.minimum.default, site.constant(most)), length, power))
    return dft(half.resize(-1, bins) * counts, length, sign, length).real


def _scaled(x: Signal, length: Length, power: float) -> Signal:
    if not power:
        return x
    if isinstance(length, int):
        return x * length**-power
    reciprocal = aten.reciprocal.default if power == 1 else aten.rsqrt.default
    return x * as_tensor(length).to(real_part(x).dtype).apply(reciprocal)


def _along_axes(
    site: Site,
    x: Signal,
    lengths: Sequence[tuple[int, Length]],
    on_last_axis: AlongLastAxis,
    sign: int,
    power: float,
) -> Signal:
    """Transforms each axis to its length. Only the last one that is listed may hold half of a spectrum."""
    assign_role(site.origin, Role.FOURIER_TRANSFORM)
    x = each_part(lambda part: part.to(site.origin.meta["val"].dtype.to_real()), x)
    stages: list[tuple[int, Length, AlongLastAxis]] = [(*pair, full_spectrum) for pair in lengths[:-1]]
    # The real signal is at the start of a transform to half of a spectrum, and at the end of one from it.
    position = len(stages) if on_last_axis is from_half_spectrum else 0
    stages[position:position] = [(*pair, on_last_axis) for pair in lengths[-1:]]
    for axis, length, transform in stages:
        x = transform(x.transpose(axis, -1), length, sign, power).transpose(axis, -1)
    return x


def _public_transform(
    on_last_axis: AlongLastAxis, sign: int, site: Site, x: Signal, sizes: Any, axes: Any, norm: str | None
) -> Signal:
    """Lowers a function of `torch.fft`. Those on one axis take a size and an axis, and the others lists."""
    if isinstance(axes, int):
        axes = [axes]
        sizes = [sizes]
    if axes is None:
        axes = range(-len(sizes), 0) if sizes else range(real_part(x).rank)
    lengths = []
    for axis, size in zip(axes, sizes or [None] * len(axes), strict=True):
        is_half = on_last_axis is from_half_spectrum and axis == axes[-1]
        if size in (None, -1):
            size = (x.size(axis) - 1) * 2 if is_half else x.size(axis)
        lengths.append((axis, size))
    divides = (norm == "forward") == (sign == FORWARD)
    power = 0.5 if norm == "ortho" else float(divides)
    return _along_axes(site, x, lengths, on_last_axis, sign, power)


_FAMILIES: dict[str, tuple[AlongLastAxis, int]] = {
    "fft": (full_spectrum, FORWARD),
    "ifft": (full_spectrum, INVERSE),
    "rfft": (half_spectrum, FORWARD),
    "ihfft": (half_spectrum, INVERSE),
    "hfft": (from_half_spectrum, FORWARD),
    "irfft": (from_half_spectrum, INVERSE),
}
for _name, _family in _FAMILIES.items():
    _ops = (getattr(aten, f"fft_{_name}{suffix}").default for suffix in ("", "2", "n"))
    in_parts(*_ops)(partial(_public_transform, *_family))

# A program that has been decomposed has the next three instead. Their `normalization` is twice the power.


@in_parts(aten._fft_c2c.default)
def _complex_to_complex(site: Site, x: Complex, axes: list[int], normalization: int, forward: bool) -> Signal:
    lengths = [(axis, x.size(axis)) for axis in axes]
    return _along_axes(site, x, lengths, full_spectrum, FORWARD if forward else INVERSE, normalization / 2)


@in_parts(aten._fft_r2c.default)
def _real_to_complex(
    site: Site, x: Expression, axes: list[int], normalization: int, onesided: bool
) -> Signal:
    lengths = [(axis, x.size(axis)) for axis in axes]
    return _along_axes(
        site, x, lengths, half_spectrum if onesided else full_spectrum, FORWARD, normalization / 2
    )


@in_parts(aten._fft_c2r.default)
def _complex_to_real(site: Site, x: Complex, axes: list[int], normalization: int, length: Length) -> Signal:
    lengths = [*((axis, x.size(axis)) for axis in axes[:-1]), (axes[-1], length)]
    return _along_axes(site, x, lengths, from_half_spectrum, INVERSE, normalization / 2)


def _shift(rounding: int, site: Site, x: Signal, axes: list[int] | None) -> Signal:
    """Rotates each axis by half of its size. `rounding` is 1 to round the new start up, and 0 for down."""

    def rotated(axis: int, part: Expression) -> Expression:
        size = part.size(axis)
        start = (size + rounding) // 2
        if isinstance(start, int) and 0 < start < bound_of(size):
            return site.cat([part.slice(axis, start), part.slice(axis, 0, start)], axis)
        # Either half may be empty.
        return site.cat([part, part], axis).slice(axis, start, start + size)

    for axis in range(real_part(x).rank) if axes is None else axes:
        x = each_part(partial(rotated, axis), x)
    return x


in_parts(aten.fft_fftshift.default)(partial(_shift, 1))
in_parts(aten.fft_ifftshift.default)(partial(_shift, 0))
