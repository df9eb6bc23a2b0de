"""Measures whole audio models on Vulkan, on speech by eSpeak. Their trained weights are seeded."""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import WhisperFeatureExtractor

from ptekit.benchmarks.model_figures import Workload, print_table
from ptekit.frontend.sources.inputs.audio import read_mono

_RATE = 16_000
_SENTENCES = ("The birch canoe slid on the smooth planks.", "Glue the sheet to the dark blue background.")
# The voice detector takes this many samples a call, and keeps this many of them for the next.
_CHUNK = 512
_CONTEXT = 64


class VoiceDetector(nn.Module):
    """Has Silero VAD's shape: a spectrogram, four convolutions, and an LSTM cell whose state stays."""

    context: Tensor
    hidden: Tensor
    cell: Tensor
    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((129, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1)):
            layers += [nn.Conv1d(inputs, outputs, 3, stride, padding=1), nn.ReLU()]
        self.encoder = nn.Sequential(*layers)
        self.recurrent = nn.LSTMCell(128, 128)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(128, 1), nn.Sigmoid())
        self.register_buffer("window", torch.hann_window(256))
        self.register_buffer("context", torch.zeros(1, _CONTEXT))
        self.register_buffer("hidden", torch.zeros(1, 128))
        self.register_buffer("cell", torch.zeros(1, 128))

    def forward(self, chunk: Tensor) -> Tensor:
        signal = nn.functional.pad(torch.cat([self.context, chunk], 1), (0, _CONTEXT), "reflect")
        spectrum = torch.stft(signal, 256, 128, window=self.window, center=False, return_complex=True)
        hidden, cell = self.recurrent(self.encoder(spectrum.abs()).squeeze(2), (self.hidden, self.cell))
        self.context.copy_(chunk[:, -_CONTEXT:])
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return self.head(hidden)


class Denoiser(nn.Module):
    """Has NSNet2's shape: two GRU layers between linear ones predict a mask for the spectrum."""

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(257, 400)
        self.recurrent = nn.GRU(400, 400, num_layers=2, batch_first=True)
        self.mask = nn.Sequential(
            nn.Linear(400, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 257), nn.Sigmoid()
        )
        self.register_buffer("window", torch.hann_window(512).sqrt())

    def forward(self, noisy: Tensor) -> Tensor:
        spectrum = torch.stft(noisy, 512, 256, window=self.window, return_complex=True)
        levels = spectrum.abs().square().clamp(min=1e-12).log10()
        mask = self.mask(self.recurrent(self.embed(levels.mT))[0]).mT
        return torch.istft(spectrum * mask, 512, 256, window=self.window, length=noisy.shape[1])


class LogMel(nn.Module):
    """Computes Whisper's features, with its own filters."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.tensor(WhisperFeatureExtractor().mel_filters).float().T)

    def forward(self, audio: Tensor) -> Tensor:
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (levels.maximum(levels.max() - 8) + 4) / 4


def speech(text: str) -> Tensor:
    """Returns a batch of one recording by eSpeak, with some noise."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-w", path, text], check=True)
        clean = torch.tensor(read_mono(path, _RATE))[None]
    return clean + 0.01 * torch.randn_like(clean)


def workloads() -> Iterator[Workload]:
    torch.manual_seed(0)
    recordings = list(map(speech, _SENTENCES))
    stream = torch.cat(recordings, 1)
    chunks = [(chunk.clone(),) for chunk in stream.split(_CHUNK, 1)[:-1]]
    yield Workload(f"Voice detector, {len(chunks)} chunks of 32 ms", VoiceDetector().eval(), chunks)
    calls = [
        (recording[:, : 3 * _RATE].clone(),) for recording in (*recordings, stream, stream[:, 4000:4400])
    ]
    yield Workload("Denoiser, up to 3 s", Denoiser().eval(), calls, [{1: Dim("n", min=400, max=3 * _RATE)}])
    lengths = [{1: Dim("n", min=400, max=30 * _RATE)}]
    yield Workload("Whisper's log-mel, up to 30 s", LogMel().eval(), calls, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=("fp16", "int8", "int4"))
    parser.add_argument("--force-fp16", action="store_true")
    arguments = parser.parse_args()
    print_table(workloads(), quantize=arguments.quantize, options={"force_fp16": arguments.force_fp16})


if __name__ == "__main__":
    main()
