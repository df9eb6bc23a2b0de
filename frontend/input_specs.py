"""Reads `--input`, such as `1x3x224x224:float32`, or `1x2..128:int64` with a dynamic size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    # The least size of each dynamic axis. Its largest is in `shape`.
    least: dict[int, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "InputSpec":
        shape, _, dtype = text.partition(":")
        dtype = dtype.strip().lower().removeprefix("torch.") or "float32"
        if dtype not in _DTYPES:
            raise unknown_name("dtype", dtype, _DTYPES)
        inside = shape.strip().strip("[]()").strip().removesuffix(",")
        sizes = re.split(r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*|\s+", inside) if inside else []
        ranges = [re.fullmatch(r"(?:(\d{1,18})\.\.)?(\d{1,18})", size, re.ASCII) for size in sizes]
        found = [match for match in ranges if match]
        if not shape.strip() or len(found) < len(ranges):
            raise UsageError(
                f"cannot read the input {text!r}: write a shape and a dtype, as in 1x3x224x224:float32. "
                "A dynamic size needs both its bounds, as in 1x2..128:int64"
            )
        least = {axis: int(match[1]) for axis, match in enumerate(found) if match[1]}
        if any(not 0 < size < int(found[axis][2]) for axis, size in least.items()):
            raise UsageError(f"a range in the input {text!r} must rise, from 1 or more")
        return cls(tuple(int(match[2]) for match in found), _DTYPES[dtype], least)

    def example(self, seed: int = 0) -> torch.Tensor:
        """Floats are seeded, between 0 and 1. Ones are valid as indices and as masks."""
        try:
            if self.dtype.is_floating_point:
                return torch.rand(self.shape, generator=torch.Generator().manual_seed(seed)).to(self.dtype)
            return torch.ones(self.shape, dtype=self.dtype)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"an input of shape {list(self.shape)} does not fit in memory") from error


def dynamic_shapes(
    specs: Sequence[InputSpec], examples: Sequence[torch.Tensor]
) -> torch.export.ShapesCollection | None:
    """Export itself finds out which of the dynamic sizes must be equal."""
    shapes = torch.export.ShapesCollection()
    for spec, example in zip(specs, examples, strict=True):
        shapes[example] = {
            axis: torch.export.Dim.DYNAMIC(min=least, max=spec.shape[axis])
            for axis, least in spec.least.items()
        }
    return shapes if any(spec.least for spec in specs) else None
