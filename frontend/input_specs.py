"""Reads `--input`, such as `1x3x224x224:float32`."""

import re
from dataclasses import dataclass

import torch

from ptekit.exir_ext.errors import UsageError, unknown_name

_DTYPES = {
    name: getattr(torch, name)
    for name in (
        "float32",
        "float16",
        "bfloat16",
        "float64",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    )
}


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def parse(cls, text: str) -> "InputSpec":
        shape, _, dtype = text.partition(":")
        dtype = dtype.strip().lower().removeprefix("torch.") or "float32"
        if dtype not in _DTYPES:
            raise unknown_name("dtype", dtype, _DTYPES)
        inside = shape.strip().strip("[]()").strip().removesuffix(",")
        sizes = re.split(r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*|\s+", inside) if inside else []
        if not shape.strip() or not all(size.isascii() and size.isdigit() for size in sizes):
            raise UsageError(
                f"cannot read the input {text!r}: write a shape and a dtype, as in 1x3x224x224:float32"
            )
        return cls(tuple(map(int, sizes)), _DTYPES[dtype])

    def example(self) -> torch.Tensor:
        """Tracing looks at no values. Ones are valid as indices and as masks."""
        try:
            return torch.ones(self.shape, dtype=self.dtype)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"an input of shape {list(self.shape)} does not fit in memory") from error
