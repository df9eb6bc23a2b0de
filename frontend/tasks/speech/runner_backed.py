"""Lets transformers' `generate` drive a Whisper file that has a runner's methods."""

import numpy as np
import torch

from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.decoders.file_backed import Call, FileBackedWhisper
from ptekit.frontend.tasks.speech.runner_methods import Interface
from ptekit.frontend.tasks.speech.steering import Steering


class RunnerBackedWhisper(FileBackedWhisper):
    def __init__(self, call: Call, record: TaskRecord, window_frames: int, interface: Interface) -> None:
        def encode(_method: str, window: torch.Tensor) -> torch.Tensor:
            return call(interface.encoder, window[0].T.flatten() if interface.takes_samples else window)

        super().__init__(encode, record, window_frames)
        self._call = call
        self._interface = interface
        self._steering = Steering.of(record)

    def _feed(self, tokens: list[int], position: int) -> torch.Tensor:
        """Returns the model's own logits, since `generate` applies the rules that the steering stands for."""
        token = torch.tensor([tokens])
        logits = self._call(
            self._interface.decoder, *self._interface.ordered(token, [position], self._encoded)
        )
        return logits[0] - self._steering(token)


def folded(samples: np.ndarray, hop_length: int, window_frames: int) -> torch.Tensor:
    """Arranges samples like a spectrogram, a column to a frame, so that `generate` can cut windows."""
    frames = max(-(-len(samples) // hop_length), window_frames)
    padded = np.pad(samples, (0, frames * hop_length - len(samples)))
    return torch.from_numpy(padded).view(1, frames, hop_length).mT
