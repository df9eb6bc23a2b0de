"""Inputs that resemble a user's, for checking a task when the user gives none."""

import wave
from pathlib import Path

import numpy as np

SENTENCES = (
    "What is the capital of France, and why did it grow up beside a river?",
    "The train left at 7:45 on Monday, but Dr. Okafor's luggage (two bags) didn't arrive until March 3.",
    "Translate to German: I really loved this film. Thank you!",
)

_RATE = 16_000
_SYLLABLE_SECONDS = 0.24
# The first three formants of the vowels in "father", "see", "food" and "bed", in hertz.
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))
_FORMANT_WIDTH = 90
_HARMONICS = 40


def write_voice(path: Path) -> Path:
    """Writes a WAV file of a few synthetic syllables.

    They are no words, but their spectrogram has the harmonics, pauses and range of speech, as noise does not.
    """
    samples = np.concatenate([_syllable(formants) for formants in _VOWELS])
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(_RATE)
        file.writeframes((samples / np.abs(samples).max() * 2**14).astype("<i2").tobytes())
    return path


def _syllable(formants: tuple[int, ...]) -> np.ndarray:
    """Returns a vowel whose pitch falls, and whose loudness swells and fades."""
    length = int(_SYLLABLE_SECONDS * _RATE)
    frequencies = np.outer(np.arange(1, _HARMONICS + 1), np.linspace(140, 110, length))
    gains = sum(1 / (1 + ((frequencies - formant) / _FORMANT_WIDTH) ** 2) for formant in formants)
    phases = 2 * np.pi * frequencies.cumsum(1) / _RATE
    return (gains * np.sin(phases) / frequencies).sum(0) * np.hanning(length)
