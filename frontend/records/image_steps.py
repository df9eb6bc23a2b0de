"""The steps by which image processors bring a photo to a model's size, as a file records them.

Libraries differ in how they round sizes and offsets, and one pixel's shift changes every value. So each step
says how it rounds. Pixels go from 0 to 255 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from PIL import Image

# A height and a width.
Size = tuple[int, int]

# These are in the order of Pillow's numbers for them.
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
TORCH_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic")
_RESIZERS = ("pillow", "torch", "torch-float")
_FITS = ("stretch", "cover", "within", "nearer", "keep")
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "down": math.floor,
    "up": math.ceil,
    "half-even": round,
    "half-up": lambda value: math.floor(value + 0.5),
}


@dataclass(frozen=True)
class Resize:
    """Resizes the photo, with this `interpolation`.

    The `fit` `stretch` gives exactly this size, and `keep` leaves the photo at its own. The others keep its
    proportions: it is scaled to `cover` this size, to lie `within` it, or by whichever of those two scales is
    `nearer` to 1. With `cover`, it is scaled less if its longer side would exceed `longest`.

    Each side is rounded by `rounding`, except with `nearer`, and then to a `multiple` by `multiple_rounding`.
    If the input's size is dynamic, `side_range` has the least and the most pixels on each side. A result
    whose longer side exceeds the most is scaled down in proportion, and rounded to the nearest `multiple`,
    with halves to even. A side that is then less than the least is stretched to that.

    The `resizer` `pillow` is Pillow's, which always antialiases. `torch` is PyTorch's on bytes, and
    `torch-float` is PyTorch's on floats, whose result is not rounded.
    """

    height: int
    width: int
    fit: str = "stretch"
    rounding: str = "down"
    longest: int | None = None
    multiple: int = 1
    multiple_rounding: str = "down"
    interpolation: str = "bilinear"
    resizer: str = "pillow"
    antialias: bool = True
    side_range: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_sizes(self.height, self.width, self.multiple, self.longest or 1)
        if self.side_range is not None:
            least, most = self.side_range
            _check_sizes(least, most)
        _check_choice(self.fit, _FITS)
        _check_choice(self.rounding, list(_ROUNDINGS))
        _check_choice(self.multiple_rounding, list(_ROUNDINGS))
        _check_choice(self.resizer, _RESIZERS)
        interpolations = INTERPOLATIONS if self.resizer == "pillow" else TORCH_INTERPOLATIONS
        _check_choice(self.interpolation, interpolations)

    def __str__(self) -> str:
        size = f"{self.height}x{self.width}"
        if self.fit == "cover" and self.height == self.width:
            cap = f", with the longer at most {self.longest}" if self.longest else ""
            return f"resizes the shorter side to {self.height}{cap}"
        if self.fit == "keep":
            return f"resizes each side to a multiple of {self.multiple}"
        return f"resizes to {size}" if self.fit == "stretch" else f"resizes toward {size}, in proportion"

    def size_after(self, size: Size) -> Size:
        sides = self._scaled(size)
        # `nearer` follows DPT's processor, which rounds only once.
        if self.fit != "nearer":
            sides = [_ROUNDINGS[self.rounding](side) for side in sides]
        height, width = (_ROUNDINGS[self.multiple_rounding](side / self.multiple) for side in sides)
        resized = (max(height, 1) * self.multiple, max(width, 1) * self.multiple)
        return within_range(resized, self.side_range, self.multiple) if self.side_range else resized

    def _scaled(self, size: Size) -> Sequence[float]:
        """Returns the scaled height and width, before rounding.

        It computes in the libraries' order, since a last digit can change what is rounded down.
        """
        if self.fit == "stretch":
            return self.height, self.width
        if self.fit == "keep":
            return size
        by_height = self.height / size[0]
        by_width = self.width / size[1]
        if self.fit == "within":
            return [side * min(by_height, by_width) for side in size]
        if self.fit == "nearer":
            scale = by_width if abs(1 - by_width) < abs(1 - by_height) else by_height
            return [side * scale for side in size]
        if self.longest and max(size) * max(by_height, by_width) > self.longest:
            shorter = self.longest * min(size) / max(size)
            if round(shorter) == min(size):
                return size
            return [round(shorter) if side == min(size) else shorter * side / min(size) for side in size]
        if by_height >= by_width:
            return self.height, self.height * size[1] / size[0]
        return self.width * size[0] / size[1], self.width

    def apply(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        if self.resizer == "pillow":
            method = INTERPOLATIONS.index(self.interpolation)
            return as_tensor(as_image(pixels.byte()).resize((size[1], size[0]), method))
        batch = pixels[None].float() if self.resizer == "torch-float" else pixels[None]
        if self.interpolation == "nearest":
            return torch.nn.functional.interpolate(batch, size, mode="nearest-exact")[0]
        return torch.nn.functional.interpolate(
            batch, size, mode=self.interpolation, antialias=self.antialias
        )[0]


@dataclass(frozen=True)
class Crop:
    """Crops the middle.

    `rounding` is for the offset, which transformers rounds down, and torchvision to even. A side that is too
    short is padded at both ends with `fill`: one level, or one for each channel.
    """

    height: int
    width: int
    rounding: str = "down"
    fill: Sequence[float] = (0,)

    def __post_init__(self) -> None:
        _check_sizes(self.height, self.width)
        _check_choice(self.rounding, list(_ROUNDINGS))
        _check_fill(self.fill)

    def __str__(self) -> str:
        return f"crops the middle to {self.height}x{self.width}"

    def size_after(self, size: Size) -> Size:
        return self.height, self.width

    def apply(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        height, width = size
        spare_rows = pixels.shape[1] - height
        spare_columns = pixels.shape[2] - width
        rounded = _ROUNDINGS[self.rounding]
        top = rounded(max(spare_rows, 0) / 2)
        left = rounded(max(spare_columns, 0) / 2)
        cropped = pixels[:, top : top + height, left : left + width]
        return _padded(
            cropped, size, self.fill, top=max(-spare_rows, 0) // 2, left=max(-spare_columns, 0) // 2
        )


@dataclass(frozen=True)
class Pad:
    """Adds rows below and columns on the right, up to this size. `fill` has one level, or one a channel."""

    height: int
    width: int
    fill: Sequence[float] = (0,)

    def __post_init__(self) -> None:
        _check_sizes(self.height, self.width)
        _check_fill(self.fill)

    def __str__(self) -> str:
        return f"pads to {self.height}x{self.width}"

    def size_after(self, size: Size) -> Size:
        return max(size[0], self.height), max(size[1], self.width)

    def apply(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        return _padded(pixels, size, self.fill)


@dataclass(frozen=True)
class ReverseChannels:
    """Turns RGB into BGR."""

    def __str__(self) -> str:
        return "turns RGB into BGR"

    def size_after(self, size: Size) -> Size:
        return size

    def apply(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        return pixels.flip(0)


Step = Resize | Crop | Pad | ReverseChannels
STEPS: dict[str, type[Step]] = {"resize": Resize, "crop": Crop, "pad": Pad, "bgr": ReverseChannels}


def step_from_json(data: Mapping[str, Any]) -> Step:
    """Parses what `step_as_json` gave. Raises a TypeError or a ValueError if it is invalid."""
    settings = dict(data)
    name = settings.pop("step", None)
    _check_choice(name, list(STEPS))
    return STEPS[name](**settings)


def step_as_json(step: Step) -> dict[str, Any]:
    name = next(name for name, kind in STEPS.items() if isinstance(step, kind))
    settings = asdict(step)
    # Earlier releases do not know this setting, and can read a file that has no use for it.
    if settings.get("side_range") is None:
        settings.pop("side_range", None)
    return {"step": name, **settings}


def within_range(size: Size, side_range: Sequence[int], multiple: int) -> Size:
    """Brings both sides into a range, as `Resize.side_range` describes."""
    least, most = side_range
    scale = min(most / max(size), 1)
    height, width = (max(round(side * scale / multiple) * multiple, least) for side in size)
    return height, width


def sizes_through(steps: Sequence[Step], size: Size) -> list[Size]:
    """Lists a photo's size at the start, and after each step."""
    sizes = [size]
    for step in steps:
        sizes.append(step.size_after(sizes[-1]))
    return sizes


def apply_steps(steps: Sequence[Step], pixels: torch.Tensor, size: Size) -> torch.Tensor:
    """Applies the steps to a photo whose size at full resolution is `size`.

    `pixels` may be a reduced copy of the photo, if the first step resizes it.
    """
    for step, after in zip(steps, sizes_through(steps, size)[1:], strict=True):
        pixels = step.apply(pixels, after)
    return pixels


def as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).view(image.height, image.width, -1).permute(2, 0, 1)


def as_image(pixels: torch.Tensor) -> Image.Image:
    from PIL import Image

    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def _padded(
    pixels: torch.Tensor, size: Size, fill: Sequence[float], top: int = 0, left: int = 0
) -> torch.Tensor:
    """Pads the pixels to `size`, with `top` rows above them and `left` columns before them."""
    channels, height, width = pixels.shape
    if (height, width) == size:
        return pixels
    canvas = torch.tensor(fill, dtype=torch.float32)[:channels, None, None].expand(channels, *size).clone()
    canvas[:, top : top + height, left : left + width] = pixels
    return canvas


def _check_sizes(*sizes: int) -> None:
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError("a step's sizes must be positive integers")


def _check_fill(fill: Sequence[float]) -> None:
    if len(fill) not in (1, 3) or not all(isinstance(level, int | float) for level in fill):
        raise ValueError("a fill is one level, or one for each channel")


def _check_choice(value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{value!r} is none of {', '.join(choices)}")
