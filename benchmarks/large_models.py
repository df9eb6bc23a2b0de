"""Models of the sizes that people ship, with tensors that exceed a phone's texture limits."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from ptekit.benchmarks import subjects
from ptekit.benchmarks.subjects import Subject


class _Detector(nn.Module):
    """A small backbone under YOLOv8's head: boxes as distributions, at 8,400 anchors of three strides."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 8, 16, 32, 32, 32)
        self.stages = nn.ModuleList(nn.Conv2d(old, new, 3, 2, 1) for old, new in pairwise(widths))
        self.heads = nn.ModuleList(nn.Conv2d(32, 64 + 80, 1) for _ in range(3))
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)
        self.anchors = nn.Buffer(torch.rand(2, 8400) * 80)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = []
        for stage in self.stages:
            x = F.silu(stage(x))
            features.append(x)
        cells = [head(feature).flatten(2) for head, feature in zip(self.heads, features[2:], strict=True)]
        boxes, classes = torch.cat(cells, 2).split((64, 80), 1)
        sides = self.expectation(boxes.view(1, 4, 16, -1).transpose(1, 2).softmax(1)).view(1, 4, -1)
        near, far = sides.chunk(2, 1)
        return torch.cat([self.anchors + (far - near) / 2, near + far, classes.sigmoid()], 1)


class _Vocabulary(nn.Module):
    """An embedding tied to an output layer, at the size of a language model's vocabulary."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(151_936, 896)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.linear(self.table(tokens) / 100, self.table.weight).softmax(-1)


def _audio() -> Subject:
    layers = nn.Conv1d(1, 512, 10, 5), nn.ReLU(), nn.Conv1d(512, 64, 3, 2), nn.ReLU(), nn.Conv1d(64, 64, 3, 2)
    return nn.Sequential(*layers), (torch.randn(1, 1, 160_000),)


def _super_resolution() -> Subject:
    doublings: list[nn.Module] = []
    for _ in range(2):
        doublings += [nn.Conv2d(8, 32, 3, padding=1), nn.PixelShuffle(2), nn.ReLU()]
    layers = nn.Conv2d(3, 8, 3, padding=1), *doublings, nn.Conv2d(8, 3, 3, padding=1)
    return nn.Sequential(*layers), (torch.randn(1, 3, 270, 480),)


LARGE: dict[str, Callable[[], Subject]] = {
    "10 s of audio": _audio,
    "Whisper's encoder": lambda: subjects.load("whisper-tiny"),
    "32 images": lambda: (subjects.load("mobilenet_v3_small")[0], (torch.randn(32, 3, 224, 224),)),
    "detector at 640": lambda: (_Detector(), (torch.randn(1, 3, 640, 640),)),
    "4x to 1080p": _super_resolution,
    "151,936 words": lambda: (_Vocabulary(), (torch.randint(151_936, (1, 128)),)),
}
