"""The forms in which a weight's numbers can be stored."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

# The tensors that stand for one weight.
Parts = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Dense:
    """The numbers as they are."""

    def encode(self, values: torch.Tensor) -> Parts:
        return (values,)

    def decode(self, parts: Parts, shape: tuple[int, ...]) -> torch.Tensor:
        return parts[0]


@dataclass(frozen=True)
class Half:
    """Rounded to float16."""

    def encode(self, values: torch.Tensor) -> Parts:
        return (values.half(),)

    def decode(self, parts: Parts, shape: tuple[int, ...]) -> torch.Tensor:
        return parts[0]


@dataclass(frozen=True)
class Grouped:
    """Signed integers, one to an int8, and a scale for each group of neighbours in an output's row."""

    bits: Literal[4, 8]
    # None makes a group of each row. A row's last group is filled up with zeros.
    group_size: int | None = None

    def encode(self, values: torch.Tensor) -> Parts:
        rows = values.reshape(len(values), -1).float()
        size = self.group_size or rows.shape[1]
        groups = F.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
        scales = groups.abs().amax(-1, keepdim=True) / (2 ** (self.bits - 1) - 1)
        return (groups / scales.where(scales > 0, 1)).round().to(torch.int8), scales

    def decode(self, parts: Parts, shape: tuple[int, ...]) -> torch.Tensor:
        integers, scales = parts
        return (integers * scales).flatten(1)[:, : torch.Size(shape[1:]).numel()].reshape(shape)


Encoding = Dense | Half | Grouped
