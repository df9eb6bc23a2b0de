"""What tells one tiled call from another. Its text is the call's key in a tuning table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import torch

from ptekit.exir_ext.graph.text import dtype_name


class Kind(StrEnum):
    PRODUCT = "product"
    ROW_PRODUCT = "row_product"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    CACHED_ATTENTION = "cached_attention"


@dataclass(frozen=True)
class Signature:
    kind: Kind
    dtype: torch.dtype
    tf32: bool
    # Shapes, strides and settings. A dynamic size counts as in the example inputs.
    numbers: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, kind: Kind, dtype: torch.dtype, tf32: bool, **numbers: Iterable[int] | int) -> Self:
        """Empty ones and zeros are left out."""
        given = {
            name: (int(own),) if isinstance(own, int) else tuple(map(int, own))
            for name, own in numbers.items()
            if own
        }
        return cls(kind, dtype, tf32 and dtype == torch.float32, given)

    @classmethod
    def parse(cls, key: str) -> Self:
        kind, dtype, *words = key.split()
        pairs = (word.split("=") for word in words if word != "tf32")
        numbers = {name: tuple(map(int, text.split(","))) for name, text in pairs}
        return cls(Kind(kind), getattr(torch, dtype), "tf32" in words, numbers)

    def number(self, name: str) -> int:
        return self.numbers.get(name, (0,))[0]

    def __str__(self) -> str:
        words = (f"{name}={','.join(map(str, own))}" for name, own in self.numbers.items())
        return " ".join([self.kind, dtype_name(self.dtype), *words, *["tf32"] * self.tf32])
