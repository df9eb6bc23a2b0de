"""The signature that tells one tiled call from another. Its text is the call's key in a tuning table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import torch

from ptekit.exir_ext.graph.text import dtype_name


class ProblemKind(StrEnum):
    """The kinds of tiled kernel. The values are written into tuning tables and libraries."""

    MATMUL = "product"
    GEMV = "row_product"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    CACHED_ATTENTION = "cached_attention"


@dataclass(frozen=True)
class Signature:
    """All that can affect which tile is fastest for a call."""

    kind: ProblemKind
    dtype: torch.dtype
    tf32: bool
    # Shapes, strides and settings, by name. A dynamic size has its value in the example inputs.
    numbers: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, kind: ProblemKind, dtype: torch.dtype, tf32: bool, **numbers: Iterable[int] | int) -> Self:
        """Builds a signature, leaving out the numbers that are zero or empty."""
        kept = {
            name: (int(value),) if isinstance(value, int) else tuple(map(int, value))
            for name, value in numbers.items()
            if value
        }
        return cls(kind, dtype, tf32 and dtype == torch.float32, kept)

    @classmethod
    def parse(cls, key: str) -> Self:
        kind, dtype, *words = key.split()
        pairs = (word.split("=") for word in words if word != "tf32")
        numbers = {name: tuple(map(int, text.split(","))) for name, text in pairs}
        return cls(ProblemKind(kind), getattr(torch, dtype), "tf32" in words, numbers)

    def number(self, name: str) -> int:
        """Returns a scalar setting, or 0 if it was left out."""
        return self.numbers.get(name, (0,))[0]

    def __str__(self) -> str:
        words = [self.kind, dtype_name(self.dtype)]
        words += [f"{name}={','.join(map(str, values))}" for name, values in self.numbers.items()]
        if self.tf32:
            words.append("tf32")
        return " ".join(words)
