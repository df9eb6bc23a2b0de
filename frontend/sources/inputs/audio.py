"""Decodes a recording in any format that FFmpeg knows."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import av
import numpy as np

from ptekit.exir_ext.errors import UsageError

# A playlist would otherwise make FFmpeg open the files and addresses that it names.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}


def read_mono(path: Path, rate: int) -> np.ndarray:
    """Returns the mean of a recording's channels, in float32 at `rate` samples a second."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    try:
        with path.open("rb") as file, av.open(file, "r", options=_ONLY_THIS_FILE) as container:
            stream = container.streams.best("audio")
            pieces = list(_resampled(container.decode(stream), rate)) if stream else []
    except (av.FFmpegError, OSError) as error:
        raise UsageError(f"cannot read {path} as a recording: {error.strerror}") from error
    if not pieces:
        raise UsageError(f"{path} holds no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise UsageError(f"{path} holds samples that are NaN or infinite")
    return samples


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[np.ndarray]:
    """Yields the frames as mono samples at `rate`.

    FFmpeg's own downmix is not used, since it makes stereo 3 dB louder than each of its channels.
    """
    # The format can change along the way, as in recordings that were joined.
    for _, same_format in groupby(
        frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)
    ):
        resampler = av.AudioResampler(format="flt", rate=rate)
        # A final None flushes the resampler.
        for frame in chain(same_format, [None]):
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(1)
