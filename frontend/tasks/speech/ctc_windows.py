"""Cuts a recording into overlapping windows that a CTC model's file can take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

# transformers' pipeline drops a sixth of a window at each end that has a neighbour.
_OVERLAP_SHARE = 6
# A shorter input would leave some model's convolutions with nothing.
SHORTEST_FRAMES = 5


class Window(NamedTuple):
    samples: np.ndarray
    # The frames of its logits that are part of the transcript.
    kept: slice


@dataclass(frozen=True)
class Windows:
    """The sizes of the windows. A frame is one row of logits."""

    frames: int
    samples_per_frame: int

    @property
    def longest(self) -> int:
        return self.frames * self.samples_per_frame

    @property
    def shortest(self) -> int:
        return SHORTEST_FRAMES * self.samples_per_frame

    @property
    def dropped_frames(self) -> int:
        return round(self.frames / _OVERLAP_SHARE)

    @property
    def step(self) -> int:
        """The samples from the start of one window to the start of the next."""
        return (self.frames - 2 * self.dropped_frames) * self.samples_per_frame

    def of(self, samples: np.ndarray) -> Iterator[Window]:
        """Yields the windows, whose kept frames cover the recording once. A very short one gets silence."""
        for start in range(0, len(samples), self.step):
            is_last = start + self.longest >= len(samples)
            kept = slice(
                self.dropped_frames if start else 0, None if is_last else self.frames - self.dropped_frames
            )
            window = samples[start : start + self.longest]
            yield Window(np.pad(window, (0, max(self.shortest - len(window), 0))), kept)
            if is_last:
                return


def takes_samples(extractor: Any) -> bool:
    """Says whether the extractor at most normalizes samples, which the file then does itself."""
    return extractor.model_input_names[0] == "input_values"


def inputs_for(samples: np.ndarray, extractor: Any) -> tuple[torch.Tensor, ...]:
    """Returns the inputs of the file's `forward`: the samples, or else features and their mask."""
    if takes_samples(extractor):
        return (torch.from_numpy(samples)[None],)
    features, mask = extracted(samples, extractor)
    return features.float().contiguous(), mask.long()


def extracted(samples: np.ndarray, extractor: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the input and the attention mask that transformers' pipeline gives to the model."""
    rate = extractor.sampling_rate
    inputs = extractor(samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
    return inputs[extractor.model_input_names[0]], inputs["attention_mask"]
