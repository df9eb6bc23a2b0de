"""Rules for `stft` and `istft`.

Both treat the signal as rows of one hop, so that a frame is a run of neighbouring rows. Framing and
overlap-add are then a few shifted slices, with no table of indices that would grow with the signal.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.expressions import Expression, Length, Site, bound_of, example_of
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.graph.roles import Role, assign_role
from ptekit.exir_ext.spectra.arithmetic import view_as_real
from ptekit.exir_ext.spectra.dft import FORWARD, INVERSE
from ptekit.exir_ext.spectra.fourier import AlongLastAxis, from_half_spectrum, full_spectrum, half_spectrum
from ptekit.exir_ext.spectra.parts import Complex, Signal, each_part, real_part
from ptekit.exir_ext.spectra.table import in_parts
from ptekit.exir_ext.verdict import require

# The most shifted copies that one stage joins. Frames that overlap more take several stages.
_MOST_COPIES = 8
# PyTorch rejects a window whose overlapped squares come below this anywhere in the result.
_LEAST_ENVELOPE = 1e-11


@in_parts(aten.stft.default)
def _stft(
    site: Site,
    x: Signal,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Signal | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Signal:
    """Lowers the operator that `torch.stft` calls after it has padded the signal for `center`."""
    assign_role(site.origin, Role.FOURIER_TRANSFORM)
    margins = _margins(n_fft, win_length)
    if align_to_window:
        x = each_part(lambda part: part.pad(-1, margins[0], margins[0]), x)
    frames = each_part(partial(_frames, size=n_fft, hop=hop or n_fft // 4), x)
    if window or any(margins):
        frames = frames * _full_window(x, window, n_fft, margins)
    is_real = isinstance(frames, Expression)
    transform: AlongLastAxis = half_spectrum if is_real and onesided is not False else full_spectrum
    spectrum = transform(frames, n_fft, FORWARD, 0.5 if normalized else 0).transpose(-1, -2)
    return spectrum if site.origin.meta["val"].is_complex() else view_as_real(site, Complex.of(spectrum))


@in_parts(aten.stft.center)
def _centered_stft(
    site: Site,
    x: Signal,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Signal | None,
    center: bool,
    pad_mode: str,
    *settings: bool,
) -> Signal:
    def padded(part: Expression) -> Expression:
        batched = part.apply(aten.unsqueeze.default, 0)
        return batched.apply(aten.pad.default, [n_fft // 2] * 2, pad_mode).apply(aten.squeeze.dim, 0)

    return _stft(site, each_part(padded, x) if center else x, n_fft, hop, win_length, window, *settings)


@in_parts(aten.istft.default)
def _istft(
    site: Site,
    spectrum: Complex,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Signal | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Length | None,
    return_complex: bool,
) -> Signal:
    require(not isinstance(window, Complex), "its window is complex")
    assign_role(site.origin, Role.FOURIER_TRANSFORM)
    hop = hop or n_fft // 4
    _check_coverage(spectrum, n_fft, hop, win_length, window, center, length)
    weights = real_part(_full_window(spectrum, window, n_fft, _margins(n_fft, win_length)))
    transform = full_spectrum if return_complex else from_half_spectrum
    frames = transform(spectrum.transpose(-1, -2), n_fft, INVERSE, 0.5 if normalized else 1) * weights

    margin = n_fft // 2 if center else 0
    overlap_add = partial(_overlap_add, hop=hop, start=margin, cropped=margin if length is None else 0)
    squares = (weights * weights).apply(aten.expand.default, [spectrum.size(-1), n_fft])
    envelope = overlap_add(squares).apply(aten.clamp.default, _LEAST_ENVELOPE)
    signal = each_part(overlap_add, frames) / envelope
    return signal if length is None else signal.resize(-1, length)


def _check_coverage(
    spectrum: Complex,
    n_fft: int,
    hop: int,
    win_length: int | None,
    window: Any,
    center: bool,
    length: Length | None,
) -> None:
    """Raises as eager does if, at the example's sizes, the windows are known to leave a sample out."""
    values = window.known_value() if window else torch.ones(win_length or n_fft)
    frames = example_of(spectrum.size(-1))
    samples = None if length is None else example_of(length)
    if values is None or frames is None or (samples is None and length is not None):
        return
    margin = n_fft // 2 if center else 0
    squares = F.pad(values.float() ** 2, _margins(n_fft, win_length))
    sums = F.conv_transpose1d(torch.ones(1, frames), squares.view(1, 1, -1), stride=hop)[0]
    envelope = sums[margin : len(sums) - margin if samples is None else margin + samples]
    if gaps := (envelope < _LEAST_ENVELOPE).nonzero().flatten().tolist():
        raise PtekitError(
            f"{describe(spectrum.real.site.origin)} has no inverse: no window covers sample {gaps[0]}, so "
            "PyTorch raises too. Use center=True, a shorter hop, or a window that does not fall to 0"
        )


def _margins(n_fft: int, win_length: int | None) -> tuple[int, int]:
    """Returns how many zeros go before and after a window that is shorter than the frame."""
    spare = n_fft - (win_length or n_fft)
    return spare // 2, spare - spare // 2


def _full_window(like: Signal, window: Signal | None, n_fft: int, margins: tuple[int, int]) -> Signal:
    x = real_part(like)
    window = window or x.site.constant(torch.ones(n_fft - sum(margins), dtype=x.dtype))
    return each_part(lambda part: part.pad(0, *margins), window)


def _stages(size: int, hop: int) -> list[int]:
    """Returns how many copies each stage joins, so that together they span the hops of one frame."""
    stages = []
    remaining = math.ceil(size / hop)
    while remaining > 1:
        stages.append(min(remaining, _MOST_COPIES))
        remaining = math.ceil(remaining / stages[-1])
    return stages


def _frames(x: Expression, size: int, hop: int) -> Expression:
    """Returns `x.unfold(-1, size, hop)`."""
    stages = _stages(size, hop)
    x = x.pad(-1, 0, math.prod(stages) * hop - size)
    count = x.size(-1) // hop
    rows = x.slice(-1, 0, count * hop).reshape(*x.sizes(-1), count, hop)
    # Each row holds this many hops so far.
    span = 1
    for copies in stages:
        last_shift = (copies - 1) * span
        shifted = [
            rows.slice(-2, shift, shift - last_shift or None) for shift in range(0, last_shift + 1, span)
        ]
        rows = x.site.cat(shifted, -1)
        span *= copies
    return rows.slice(-1, 0, size)


def _overlap_add(frames: Expression, hop: int, start: int, cropped: int) -> Expression:
    """Sums frames that lie one hop apart. The result begins at `start`, and lacks the last `cropped` sums."""
    size = bound_of(frames.size(-1))
    stages = _stages(size, hop)
    span = math.prod(stages)
    spare = span * hop - size
    rows = frames.pad(-1, 0, spare)
    for copies in reversed(stages):
        span //= copies
        last_shift = (copies - 1) * span
        shifted = [
            rows.slice(-1, shift * hop, (shift + span) * hop).pad(-2, shift, last_shift - shift)
            for shift in range(0, last_shift + 1, span)
        ]
        rows = sum(shifted[1:], shifted[0])
    signal = rows.reshape(*rows.sizes(-2), rows.size(-2) * hop)
    return signal.slice(-1, start, -(spare + cropped) or None)
