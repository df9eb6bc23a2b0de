"""Reads a photo as a model's input, by the preprocessing that its file records."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.image_steps import Crop, Resize, Size, Step, apply_steps, sizes_through
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.sources.inputs.photos import MOST_PIXELS, read_photo


def is_image(declared: Value) -> bool:
    """Says whether an input could take a photo."""
    shape = declared.shape or []
    return len(shape) in (3, 4) and shape[-3] in (1, 3) and not declared.type.startswith(("int", "bool"))


def read_image(path: Path, preprocessing: Preprocessing, declared: Value) -> torch.Tensor:
    """Prepares a photo for an input. An input of bytes gets the pixels as they are, with no mean or std."""
    shape = declared.shape or []
    if not is_image(declared):
        raise UsageError(f"{path} is no .npy file, and its input, {declared.type}{shape}, is no image")
    if preprocessing.refusal:
        raise UsageError(
            f"cannot prepare {path} for this model: {preprocessing.refusal}. "
            "Prepare it with the model's own processor, and give the result as a .npy file"
        )
    channels, height, width = shape[-3:]
    if {len(preprocessing.mean), len(preprocessing.std)} - {1, channels}:
        raise UsageError(f"the file's preprocessing is not for images of {channels} channels")

    steps = preprocessing.steps_to((height, width))
    if steps and isinstance(steps[0], Resize) and steps[0].antialias:
        # With twice the pixels that the resize gives, its filter hides that the photo was reduced.
        photo = read_photo(path, channels, enough=2 * max(height, width, steps[0].height, steps[0].width))
    else:
        photo = read_photo(path, channels)
    _check_fit(path, steps, photo.size, declared)
    pixels = apply_steps(steps, photo.pixels, photo.size)
    if declared.type != "uint8":
        pixels = preprocessing.normalized(pixels)
    batch = [1 if declared.is_dynamic else size for size in shape[:-3]]
    return pixels.to(getattr(torch, declared.type)).expand(*batch, *pixels.shape)


def photo_scale(path: Path, preprocessing: Preprocessing, declared: Value) -> tuple[float, float] | None:
    """Returns the factors from an input's columns and rows to its photo's, or None if that is cropped."""
    *_, channels, height, width = declared.shape or []
    steps = preprocessing.steps_to((height, width))
    if any(isinstance(step, Crop) for step in steps):
        return None
    size = read_photo(path, channels, enough=1).size
    resized = sizes_through([step for step in steps if isinstance(step, Resize)], size)[-1]
    return size[1] / resized[1], size[0] / resized[0]


def _check_fit(path: Path, steps: Sequence[Step], size: Size, declared: Value) -> None:
    """Refuses a photo that the steps do not bring to the input's size, as when they keep its proportions."""
    sizes = sizes_through(steps, size)
    if any(height * width > MOST_PIXELS for height, width in sizes):
        raise UsageError(
            f"{path} is {size[0]}x{size[1]}, and resizing it would pass the limit of "
            f"{MOST_PIXELS // 10**6} megapixels"
        )
    *leading, most_height, most_width = declared.shape or []
    height, width = sizes[-1]
    is_within = height <= most_height and width <= most_width
    if (height, width) == (most_height, most_width) or (declared.is_dynamic and is_within):
        return
    described = ", then ".join(map(str, steps)) or "does not resize"
    needed = "x".join(map(str, [*leading, height, width]))
    raise UsageError(
        f"the model's processor {described}. That makes {path} {height}x{width}, and the file takes "
        f"{most_height}x{most_width}{' at most' if declared.is_dynamic else ''}. "
        f"Export with --input {needed}, or with ranges that hold that size"
    )
