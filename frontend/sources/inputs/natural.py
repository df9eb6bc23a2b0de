"""Inputs that resemble a user's, for checking a task when the user gives none."""

import wave
from pathlib import Path

import numpy as np

SENTENCES = (
    "What is the capital of France, and why did it grow up beside a river?",
    "The train left at 7:45 on Monday, but Dr. Okafor's luggage (two bags) didn't arrive until March 3.",
    "Translate to German: I really loved this film. Thank you!",
)
PHOTO_PROMPT = "What is in this photo, and which colours does it have?"

_RATE = 16_000
_SYLLABLE_SECONDS = 0.24
# The first three formants of the vowels in "father", "see", "food" and "bed", in hertz.
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))
_FORMANT_WIDTH = 90
_HARMONICS = 40

# The heights and widths of a wide photo and a tall one.
PHOTO_SIZES = ((480, 640), (500, 375))
_DISCS = 400
# The radii of the discs, as fractions of the photo's shorter side.
_RADII = (0.02, 0.4)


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


def write_photo(path: Path, size: tuple[int, int]) -> Path:
    """Writes a PNG file of shaded discs that hide one another, which is known as a dead leaves image.

    It shows no objects, but it has the edges, flat regions and spectrum of a photo, as noise does not.
    """
    from PIL import Image, ImageDraw, ImageFilter

    height, width = size
    random = np.random.default_rng(size)
    image = Image.new("RGB", (width, height), "grey")
    canvas = ImageDraw.Draw(image)
    # The large discs go to the back, where they leave the small ones in sight.
    for radius in np.geomspace(*_RADII, _DISCS)[::-1] * min(size):
        centre = (random.uniform(0, width), random.uniform(0, height))
        # The channels of a natural colour are close to one another.
        colour = (random.uniform(0, 255) + random.normal(0, 30, 3)).clip(0, 255)
        canvas.circle(centre, radius, fill=tuple(map(int, colour)))
    light = np.linspace(1.15, 0.75, height)[:, None, None]
    grain = random.normal(0, 3, (height, width, 3))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) * light + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, compress_level=1)
    return path
