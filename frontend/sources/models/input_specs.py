"""Reads `--input`, such as `1x3x224x224:float32`, or `1x2..128:int64` with a dynamic size.

A range can have a name, as in `batch=1..16x3`. Axes of one name are equal, and later ones need only the name.
"""

import re
from collections.abc import Mapping, Sequence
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
_SEPARATOR = re.compile(r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*|\s+")
_SIZE = re.compile(r"(?:(?P<name>[A-Za-z_]\w*)=)?(?:(?P<least>\d{1,18})\.\.)?(?P<most>\d{1,18})", re.ASCII)


@dataclass(frozen=True)
class _AxisSize:
    most: int
    # Only a dynamic size has a lower bound, and may have a name.
    least: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class InputSpec:
    """The shape and dtype of one input, as `--input` gives them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The lower bound of each dynamic axis. Its upper bound is in `shape`.
    least: dict[int, int] = field(default_factory=dict)
    # The name of each dynamic axis that has one.
    names: dict[int, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, earlier: Sequence["InputSpec"] = ()) -> "InputSpec":
        """Parses one `--input`. It may use the names that the `earlier` inputs gave to their ranges."""
        shape, _, dtype = text.partition(":")
        dtype = dtype.strip().lower().removeprefix("torch.") or "float32"
        if dtype not in _DTYPES:
            raise unknown_name("dtype", dtype, _DTYPES)
        named = {
            name: _AxisSize(spec.shape[axis], spec.least[axis], name)
            for spec in earlier
            for axis, name in spec.names.items()
        }
        if not shape.strip():
            raise _unreadable(text)
        rest = shape.strip().strip("[]()").strip().removesuffix(",")
        sizes: list[_AxisSize] = []
        while rest:
            size, rest = _next_size(rest, named, text)
            sizes.append(size)
            if size.name and named.setdefault(size.name, size) != size:
                raise UsageError(f"the input {text!r} gives {size.name} another range than it had before")
        return cls(
            shape=tuple(size.most for size in sizes),
            dtype=_DTYPES[dtype],
            least={axis: size.least for axis, size in enumerate(sizes) if size.least},
            names={axis: size.name for axis, size in enumerate(sizes) if size.name},
        )

    def example(self, seed: int = 0) -> torch.Tensor:
        """Returns an input at the upper bounds.

        Floats are seeded, between 0 and 1. Other dtypes are filled with ones, which are valid as indices and
        as masks.
        """
        try:
            if self.dtype.is_floating_point:
                return torch.rand(self.shape, generator=torch.Generator().manual_seed(seed)).to(self.dtype)
            return torch.ones(self.shape, dtype=self.dtype)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"an input of shape {list(self.shape)} does not fit in memory") from error


def parse_inputs(texts: Sequence[str]) -> list[InputSpec]:
    specs: list[InputSpec] = []
    for text in texts:
        specs.append(InputSpec.parse(text, specs))
    return specs


def _next_size(rest: str, named: Mapping[str, _AxisSize], text: str) -> tuple[_AxisSize, str]:
    """Takes one size, and the separator after it, off the front of a shape."""
    # A name may hold an x, so the longest known name goes first.
    for name in sorted(named, key=len, reverse=True):
        if rest.startswith(name):
            after = _skip_separator(rest.removeprefix(name))
            if after is not None:
                return named[name], after
    match = _SIZE.match(rest)
    if not match:
        raise _unreadable(text)
    after = _skip_separator(rest[match.end() :])
    if after is None:
        raise _unreadable(text)
    least = int(match["least"]) if match["least"] else None
    size = _AxisSize(int(match["most"]), least, match["name"])
    if size.least is None and size.name:
        raise UsageError(f"{size.name} in the input {text!r} needs a range, as in {size.name}=1..16")
    if size.least is not None and not 0 < size.least < size.most:
        raise UsageError(f"a range in the input {text!r} must rise, from 1 or more")
    return size, after


def _skip_separator(rest: str) -> str | None:
    """Returns the rest of a shape after a separator, "" at its end, or None if the text is neither."""
    if not rest:
        return ""
    separator = _SEPARATOR.match(rest)
    return rest[separator.end() :] if separator and separator.end() < len(rest) else None


def _unreadable(text: str) -> UsageError:
    return UsageError(
        f"cannot read the input {text!r}: write a shape and a dtype, as in 1x3x224x224:float32. "
        "A dynamic size needs both its bounds, as in 1x2..128:int64, "
        "and so does the first use of a name, as in batch=1..16x128:int64"
    )


def dynamic_shapes(
    specs: Sequence[InputSpec], examples: Sequence[torch.Tensor]
) -> torch.export.ShapesCollection | None:
    """Returns an independent range for each dynamic axis, or None if there is no such axis.

    `tie_axes` is what makes sizes equal.
    """
    shapes = torch.export.ShapesCollection()
    for spec, example in zip(specs, examples, strict=True):
        shapes[example] = {
            axis: torch.export.Dim.DYNAMIC(min=least, max=spec.shape[axis])
            for axis, least in spec.least.items()
        }
    return shapes if any(spec.least for spec in specs) else None
