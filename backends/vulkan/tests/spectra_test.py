"""Fourier transforms, `stft`, `istft` and complex arithmetic."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.export import Dim

import ptekit
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import on_each_runner


def in_pairs(function):
    """Returns a function with a real tensor of pairs for each of the complex results."""

    def forward(*inputs):
        results = function(*inputs)
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    return forward


@in_pairs
def fft_family(x):
    z = torch.complex(x, x.flip(0))
    for norm in (None, "ortho", "forward"):
        yield from (fft.fft(x, 7, 0, norm), fft.ifft(z, norm=norm), fft.rfft(x, 4, norm=norm))
        yield from (fft.irfft(z, 5, 1, norm), fft.hfft(z, 20, norm=norm), fft.ihfft(x, norm=norm))
    yield from (fft.fft2(x), fft.ifft2(z, (3, 8)), fft.rfft2(x), fft.irfft2(z), fft.hfft2(z), fft.ihfft2(x))
    yield from (fft.fftn(x), fft.rfftn(x, dim=(2, 0)), fft.irfftn(z, (-1, 9)), fft.hfftn(z, dim=(0, 1)))
    yield from (fft.fftshift(z), fft.ifftshift(x, 1), fft.irfft(x), fft.fft((x * 9).long()), fft.rfft(x, 1))


@in_pairs
def along_a_dynamic_axis(x):
    z = torch.complex(x, x * x)
    yield fft.irfft(fft.rfft(x, dim=0, norm="ortho") * (1 + 2j), x.shape[0], dim=0)
    yield from (fft.fft(x, 8, 0), fft.fftshift(fft.ifft2(z)))


@in_pairs
def arithmetic(m, pairs, x):
    z = torch.view_as_complex(pairs)
    w = torch.polar(x.abs(), x * 2)
    modes = torch.zeros(3, 6, dtype=torch.complex64)
    modes[:, :2] = torch.einsum("bi,io->bo", z, m.weight)
    yield from (z.abs(), z.angle(), torch.atan2(w.imag, w.real), z.conj().imag, z.sgn(), modes, z @ w.mH)
    yield from (z * w, z / w, x / z, z / 2j, x - z, 1 - z, z[0] + x, x + 2j, z**2, z**-1.5, z.sqrt(), z.log())
    yield from (torch.exp(1j * x), z.exp(), torch.where(x > 0, z, 0), z.masked_fill(x > 0, 1 + 2j))
    yield from (torch.cat([z, x], 1), z[:, 1:3].T, z.mean(0), F.pad(z, (1, 2)), *z.chunk(2, 1), z[:, [0, 2]])


@in_pairs
def short_time(m, x):
    def stft(signal, *settings, **named):
        return torch.stft(signal, *settings, return_complex=True, **named)

    padded = [stft(x, 16, 4, window=m.window, pad_mode=mode) for mode in ("reflect", "replicate", "circular")]
    narrow = stft(x, 20, 7, 16, m.window, normalized=True, pad_mode="constant")
    dense = stft(x[0], 15, 1, onesided=False)
    of_complex = stft(x * (1 + 2j), 16, win_length=9)
    yield from (*padded, narrow, dense, of_complex, torch.stft(x, 16, 20, center=False, return_complex=False))
    yield stft(x, 20, 5, 16, m.window, center=False, align_to_window=True)
    yield torch.istft(padded[0] * 1j, 16, 4, window=m.window)
    yield torch.istft(narrow * 2j, 20, 7, 16, m.window, normalized=True, length=x.shape[-1])
    yield torch.istft(dense, 15, 1, onesided=False, length=40)
    yield of_complex.istft(16, win_length=9, return_complex=True)
    yield torch.istft(input=padded[1], n_fft=16, hop_length=5, center=False)
    # This view relies on the strides that eager gives a spectrum.
    yield padded[0].abs().transpose(1, 2).view(2, -1)


def log_mel(m, x):
    """Computes Whisper's features."""
    spectrum = torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True)
    levels = (m.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
    return (levels.maximum(levels.max() - 8) + 4) / 4


def denoise(m, x):
    spectrum = torch.stft(x, 256, 64, window=m.window, return_complex=True)
    mask = m.linear(spectrum.abs().mT / 64).sigmoid().mT
    return torch.istft(spectrum * mask, 256, 64, window=m.window, length=x.shape[-1])


def vocode(m, features):
    levels, phases = m.linear(features).mT.chunk(2, 1)
    return torch.istft(levels.exp() * (phases.cos() + 1j * phases.sin()), 1024, 256, window=m.window)


def denoiser():
    return Function(denoise, linear=seeded(nn.Linear(129, 129)), window=torch.hann_window(256))


SHORT_TIME = Function(short_time, window=torch.hann_window(16))
WEIGHT = nn.Parameter(torch.complex(randn(4, 2), randn(4, 2, seed=1)))
# name: (the model, the range of each dynamic axis, the inputs of each call, with the example first)
CASES = {
    "the FFT family": (Function(fft_family), {}, [[randn(3, 5, 6)]]),
    "a dynamic transform": (
        Function(along_a_dynamic_axis),
        {0: (1, 12)},
        [[randn(n, 3)] for n in (5, 1, 12, 2)],
    ),
    "factored and prime lengths": (
        Function(in_pairs(lambda x: (fft.irfft(fft.rfft(x, 2048) * 1j), fft.fft(x), fft.rfft(x, 1031)))),
        {},
        [[randn(2, 1000)]],
    ),
    "arithmetic": (Function(arithmetic, weight=WEIGHT), {}, [[randn(3, 4, 2), randn(3, 4)]]),
    "stft and istft": (SHORT_TIME, {1: (20, 64)}, [[randn(2, length)] for length in (50, 20, 64, 33)]),
    "a mel front end": (
        Function(log_mel, filters=randn(80, 201).abs()),
        {0: (201, 16_000)},
        [[randn(length)] for length in (4000, 201, 16_000)],
    ),
    "a denoiser": (denoiser(), {}, [[randn(1, 2048)]]),
    "a denoiser with a dynamic batch and length": (
        denoiser(),
        {0: (1, 2), 1: (129, 10_000)},
        [[randn(*shape)] for shape in ((2, 2048), (1, 129), (2, 10_000), (1, 1001))],
    ),
    "a vocoder": (
        Function(vocode, linear=seeded(nn.Linear(8, 1026)), window=torch.hann_window(1024)),
        {1: (2, 40)},
        [[randn(1, frames, 8)] for frames in (9, 2, 40)],
    ),
}


def lower_whole(model, inputs, ranges=None, **settings):
    dynamic = torch.export.ShapesCollection()
    if ranges:
        dynamic[inputs[0]] = {
            axis: Dim(f"n{axis}", min=low, max=high) for axis, (low, high) in ranges.items()
        }
    lowered = ptekit.lower(model, tuple(inputs), dynamic_shapes=dynamic if ranges else None, **settings)
    assert len(lowered.report.partitions) == 1
    assert not cpu_kernels(lowered.buffer)
    return lowered


@cache
def lowered_case(name):
    model, ranges, calls = CASES[name]
    return lower_whole(model, calls[0], ranges).buffer


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_a_model_is_one_partition_and_right_at_each_length(name, run):
    model, _, calls = CASES[name]
    assert_matches_eager(run, lowered_case(name), model, *calls)


@on_each_runner
def test_a_program_that_is_decomposed_already(run):
    model, x = Function(lambda x: fft.irfft2(fft.rfft2(x, norm="ortho") * 1j)), randn(2, 5, 6)
    assert_matches_eager(run, ptekit.lower(export(model, x).run_decompositions()).buffer, model, [x])


@on_each_runner
def test_the_squares_of_a_long_dynamic_transform_do_not_overflow(run):
    model = Function(in_pairs(lambda x: [fft.rfft(x)]))
    buffer = lower_whole(model, [randn(100)], {0: (1, 50_000)}).buffer
    assert_matches_eager(run, buffer, model, [randn(49_999)], [randn(3)])


@on_each_runner
def test_the_phase_of_a_real_bin_is_not_left_to_rounding(run):
    model = Function(lambda x: [fft.rfft(x, n).angle()[:, :: n // 2] for n in (64, 2 * 3**6, 2 * 521)])
    x = randn(16, 1500)
    assert_matches_eager(run, lower_whole(model, [x]).buffer, model, [x])


@on_each_runner
def test_complex_inputs_and_outputs_are_converted_on_the_cpu(run):
    model = Function(lambda z: (fft.ifft(z).T, z.sum() * 1j))
    z = torch.complex(randn(3, 8), randn(3, 8, seed=1))
    lowered = ptekit.lower(model, (z,))
    assert len(lowered.report.partitions) == 1
    assert_matches_eager(run, lowered.buffer, model, [z])


@on_each_runner
@pytest.mark.parametrize("settings", [{"quantize": "int4"}, {"options": {"force_fp16": True}}], ids=str)
def test_a_quiet_tone_beside_a_loud_one_survives_lower_precision(settings, run):
    def forward(m, x):
        levels = torch.stft(x, 256, window=m.window, center=False, return_complex=True).abs()
        return m.linear(levels.mT), levels[:, 100]

    model = Function(forward, linear=seeded(nn.Linear(129, 8)), window=torch.hann_window(256))
    phases = torch.arange(1024, dtype=torch.float64)[None] * (2 * math.pi / 256)
    x = ((10 * phases).sin() + 1e-4 * (100 * phases).sin()).float()
    lowered = lower_whole(model, [x], **settings)
    assert all(
        weight.encoding == "float32" or weight.name == "linear.weight" for weight in lowered.report.weights
    )
    ((_, quiet),) = run(lowered.buffer, [[x]])
    assert_close(quiet, model(x)[1], tolerance=5e-3)


@pytest.mark.parametrize("length", [2**16, 65_537], ids=["a power of two", "a prime"])
def test_the_file_grows_with_the_length_and_not_with_its_square(length):
    lowered = lower_whole(Function(lambda x: fft.rfft(x).abs()), [randn(length)])
    assert len(lowered.buffer) < 64 * length


def test_a_transform_beyond_the_longest_is_refused():
    def forward(x):
        return fft.rfft(x).abs()

    with pytest.raises(ptekit.PtekitError, match=r"fft_rfft.*spectra_test\.py:\d+.* 1,048,577 points"):
        ptekit.lower(Function(forward), (torch.zeros(2**20 + 1),))


@on_each_runner
def test_magnitudes_whose_squares_do_not_fit(run):
    @in_pairs
    def forward(pairs):
        z = torch.view_as_complex(pairs)
        return z.abs().log(), z / z.abs(), z.sgn(), z / z.flip(0)

    model, x = Function(forward), randn(4, 4, 2)
    assert_matches_eager(run, lower_whole(model, [x]).buffer, model, [x * 1e-25], [x * 1e25])


@on_each_runner
def test_silence_has_a_magnitude_and_an_angle_in_fp16(run):
    def forward(m, x):
        z = torch.complex(m.linear(x), x)
        return m.linear(z.abs()), m.linear(z.angle())

    model, x = seeded(Function(forward, linear=nn.Linear(64, 64, bias=False))), randn(8, 64)
    buffer = lower_whole(model, [x], options={"force_fp16": True}).buffer
    assert_matches_eager(run, buffer, model, [torch.zeros_like(x)])


@on_each_runner
def test_a_real_tensor_like_a_complex_one_and_bins_chosen_by_a_mask(run):
    def forward(x):
        z = fft.rfft(x)
        return torch.ones_like(z, dtype=torch.float32) - z.abs(), z[x[:, :5] > 0].abs()

    model, x = Function(forward), randn(4, 8)
    assert_matches_eager(run, ptekit.lower(model, (x,)).buffer, model, [x], [-x.abs()])


def test_an_istft_whose_windows_leave_a_sample_out_is_refused():
    def forward(x):
        return torch.istft(x * 1j, 16, 4, window=torch.hann_window(16).sqrt(), center=False)

    with pytest.raises(ptekit.PtekitError, match=r"istft.*spectra_test\.py:\d+.*no window covers sample 0"):
        ptekit.lower(export(Function(forward), randn(9, 5)))
