"""Measures models whose sizes depend on values: a small text-to-speech model, and torchvision's detectors.

All have seeded weights. The detectors see real photos, and their reference is the library's own model.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.export import Dim
from torchvision.models import get_model

from ptekit.benchmarks.model_figures import Workload, print_table
from ptekit.frontend.eager.detectors import with_fixed_results
from ptekit.frontend.sources.models.detector_weights import scale_like_trained
from ptekit.tests.support.detectors import photo

_DETECTORS = ("ssdlite320_mobilenet_v3_large", "retinanet_resnet50_fpn", "fcos_resnet50_fpn")
_WIDTH = 128
_MOST_PHONEMES = 64
_MOST_FRAMES = 512


class Block(nn.Module):
    """FastSpeech's block: attention, and then two convolutions over time."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(_WIDTH, 2, batch_first=True)
        self.convolutions = nn.Sequential(
            nn.Conv1d(_WIDTH, 4 * _WIDTH, 9, padding=4), nn.ReLU(), nn.Conv1d(4 * _WIDTH, _WIDTH, 1)
        )
        self.first_norm = nn.LayerNorm(_WIDTH)
        self.second_norm = nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first_norm(x + self.attention(x, x, x, need_weights=False)[0])
        return self.second_norm(x + self.convolutions(x.transpose(1, 2)).transpose(1, 2))


class FastSpeech(nn.Module):
    """Turns phonemes into a mel spectrogram, with as many frames for each as it predicts."""

    def __init__(self) -> None:
        super().__init__()
        self.phonemes = nn.Embedding(80, _WIDTH)
        self.positions = nn.Parameter(torch.randn(_MOST_FRAMES, _WIDTH))
        self.encoder = nn.Sequential(Block(), Block())
        self.log_durations = nn.Sequential(
            nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1), nn.ReLU(), nn.Conv1d(_WIDTH, 1, 3, padding=1)
        )
        self.decoder = nn.Sequential(Block(), Block())
        self.to_mel = nn.Linear(_WIDTH, 80)

    def forward(self, phonemes: Tensor) -> Tensor:
        encoded = self.encoder(self.phonemes(phonemes) + self.positions[: phonemes.shape[1]])
        durations = (self.log_durations(encoded.transpose(1, 2))[0, 0] + 1.5).exp().round().clamp(1, 8).long()
        frames = encoded.repeat_interleave(durations, dim=1)
        torch._check(frames.shape[1] <= _MOST_FRAMES)
        return self.to_mel(self.decoder(frames + self.positions[: frames.shape[1]]))


def speech_workload() -> Workload:
    torch.manual_seed(0)
    calls = [(torch.randint(80, (1, count)),) for count in (20, 1, _MOST_PHONEMES)]
    name = f"FastSpeech, up to {_MOST_PHONEMES} phonemes and {_MOST_FRAMES} frames"
    return Workload(name, FastSpeech().eval(), calls, [{1: Dim("n", max=_MOST_PHONEMES)}])


def detector_workload(name: str, side: int) -> Workload:
    """`side` is the size to which the detector resizes photos, unless it has a fixed one."""
    torch.manual_seed(0)
    size = {} if name.startswith("ssd") else {"min_size": side}
    model = get_model(name, weights=None, weights_backbone=None, **size)
    scale_like_trained(model)
    image = photo("astronaut")
    seen = model.transform.fixed_size[0] if model.transform.fixed_size else side
    return Workload(f"{name}, at {seen}x{seen}", with_fixed_results(model), [(image,)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["fastspeech", *_DETECTORS], help="by torchvision's names"
    )
    parser.add_argument("--side", type=int, default=256, help="for RetinaNet and FCOS, whose own is 800")
    arguments = parser.parse_args()

    def workloads() -> Iterator[Workload]:
        for name in arguments.models:
            yield speech_workload() if name == "fastspeech" else detector_workload(name, arguments.side)

    print_table(workloads())


if __name__ == "__main__":
    main()
