"""Steps from a recording to a speech model's input, and from its frames to tokens."""

from dataclasses import dataclass
from typing import Literal

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class DecodeAudio(Step, name="decode_audio"):
    """Reads a recording as samples from -1 to 1 at `sample_rate`, with its channels averaged."""

    sample_rate: int


@dataclass(frozen=True)
class NormalizeSamples(Step, name="normalize_samples"):
    """Computes `(x - mean) / sqrt(variance + epsilon)`, with the mean and the variance of the samples."""

    epsilon: float = 1e-7


@dataclass(frozen=True)
class LogMel(Step, name="log_mel"):
    """Computes Whisper's spectrogram, for the input that `input` names.

    Zeros are appended up to `samples`. Each frame is the squared magnitude of an FFT of `n_fft` samples under
    a periodic Hann window. Frames are centred every `hop_length` samples, with the ends reflected, and the
    last is dropped. `mel_bins` triangular filters of equal area cover `min_frequency` to `max_frequency`.
    Then `x = log10(max(x, 1e-10))`, and the result is `(max(x, largest x - 8) + 4) / 4`.
    """

    input: str
    samples: int
    n_fft: int
    hop_length: int
    mel_bins: int
    min_frequency: float = 0.0
    max_frequency: float = 8000.0
    mel_scale: Literal["slaney", "htk"] = "slaney"


@dataclass(frozen=True)
class CtcDecode(Step, name="ctc_decode"):
    """Takes each frame's likeliest token, merges runs of one token, and then drops the `blank` token.

    The transcript is the other tokens' `labels`, joined and stripped. `<0xNN>` in a label is a byte of UTF-8.
    """

    blank: int
    output: str = "logits"
