"""Reads a recording as a speech model takes it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.hubs import library_of


def spectrograms(path: Path, settings: dict[str, Any]) -> list[torch.Tensor]:
    """One for each stretch that the encoder takes. `settings` are those of the model's feature extractor."""
    extractor = library_of("hf").WhisperFeatureExtractor.from_dict(settings)
    samples, rate = _mono(path, extractor.sampling_rate), extractor.sampling_rate
    stretches = np.split(samples, range(extractor.n_samples, len(samples), extractor.n_samples))
    return [extractor(each, sampling_rate=rate, return_tensors="pt").input_features for each in stretches]


def _mono(path: Path, rate: int) -> np.ndarray:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    try:
        own_rate, stored = wavfile.read(path)
    except Exception as error:
        raise UsageError(f"cannot read {path} as a WAV file: {first_line(error)}") from error
    if not stored.size or own_rate <= 0:
        raise UsageError(f"{path} holds no sound")
    samples = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        # Bytes alone are unsigned.
        half = 2.0 ** (8 * stored.itemsize - 1)
        samples = samples / half - (stored.dtype.kind == "u")
    return resample_poly(samples.reshape(len(samples), -1).mean(1), rate, own_rate)
