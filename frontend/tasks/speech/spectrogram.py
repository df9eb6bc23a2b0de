"""Whisper's spectrogram, from transformers' extractor and as a module that can be traced."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

_LEAST_POWER = 1e-10
# Nothing is quieter than so many powers of ten below the loudest bin.
_DYNAMIC_RANGE = 8.0


def spectrogram_of(samples: np.ndarray, extractor: Any) -> torch.Tensor:
    """Returns the spectrogram as transformers' pipeline makes it. A short one fills the encoder's window."""
    return extractor(
        samples,
        sampling_rate=extractor.sampling_rate,
        truncation=False,
        padding="longest" if len(samples) > extractor.n_samples else "max_length",
        return_tensors="pt",
    ).input_features


class Spectrogram(torch.nn.Module):
    """Turns the samples of up to one window into the encoder's input."""

    window: torch.Tensor
    filters: torch.Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.length = extractor.n_samples
        self.hop_length = extractor.hop_length
        self.register_buffer("window", torch.hann_window(extractor.n_fft))
        self.register_buffer(
            "filters", torch.tensor(extractor.mel_filters.T[None].copy(), dtype=torch.float32)
        )

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        # Padding by the rest of the window would give the result a size that only looks dynamic.
        padded = F.pad(samples, (0, self.length))[: self.length]
        spectrum = torch.stft(
            padded[None], len(self.window), self.hop_length, window=self.window, return_complex=True
        )
        power = (spectrum.real.square() + spectrum.imag.square())[..., :-1]
        # As a `bmm`, the filters are no layer. Quantizing them, or the power, would drown the quiet bins.
        level = torch.bmm(self.filters, power).clamp(min=_LEAST_POWER).log10()
        return (torch.maximum(level, level.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE) + 4) / 4


class LibrarySpectrogram(torch.nn.Module):
    """Takes the calls of a `Spectrogram`, and has transformers' extractor compute them."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.extractor = extractor

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return spectrogram_of(samples.float().numpy(), self.extractor).to(samples.dtype)
