"""Draws boxes, masks and depth, and saves the picture or the arrays behind it."""

from __future__ import annotations

import colorsys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.files import write_atomically
from ptekit.frontend.records.image_steps import as_image

if TYPE_CHECKING:
    from PIL import Image

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
_ARRAYS = ".npz"
# Steps of this size around the colour wheel stay far from all earlier ones.
_GOLDEN_TURN = 0.381966
_MASK_OPACITY = 0.55
# The height of a caption, as a fraction of the picture's longer side.
_TEXT_HEIGHT = 0.02
_LEAST_TEXT_PIXELS = 10

Colour = tuple[int, int, int]


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (*_FORMATS, _ARRAYS):
        raise UsageError(f"cannot tell what to write to {path}: end it in {', '.join(_FORMATS)} or {_ARRAYS}")


def save_result(path: Path | None, draw: Callable[[], Image.Image], arrays: Mapping[str, Any]) -> str | None:
    """Writes the picture, or the arrays to a `.npz` file. Returns the file's name, if there is one."""
    if path is None:
        return None
    suffix = path.suffix.lower()
    if suffix == _ARRAYS:
        write_atomically(path, lambda file: np.savez_compressed(file, **arrays))
    else:
        write_atomically(path, lambda file: draw().save(file, _FORMATS[suffix]))
    return str(path)


def closing_lines(runner: str, written: str | None) -> list[str]:
    """Returns the lines that end the summary of an answer."""
    return [f"ran on          {runner}", *([f"wrote           {written}"] if written else [])]


def draw_boxes(pixels: torch.Tensor, boxes: Sequence[tuple[Sequence[int], int, str]]) -> Image.Image:
    """Draws each box, which comes with its class and its caption. Later ones lie over earlier ones."""
    from PIL import ImageDraw

    picture = as_image(pixels).convert("RGB")
    canvas = ImageDraw.Draw(picture)
    thickness = max(_text_height(picture) // 6, 1)
    for (left, top, right, bottom), label, caption in boxes:
        corners = (min(left, right), min(top, bottom), max(left, right), max(top, bottom))
        canvas.rectangle(corners, outline=_colour(label), width=thickness)
        _write(picture, corners[:2], caption, _colour(label))
    return picture


def draw_masks(pixels: torch.Tensor, segmentation: torch.Tensor, captions: Sequence[str]) -> Image.Image:
    """Tints each segment. `segmentation` has each pixel's place in `captions`, or -1 for none."""
    from PIL import Image

    photo = as_image(pixels).convert("RGB")
    places = segmentation.numpy()
    # The last colour is the one that -1 finds.
    palette = np.array([*map(_colour, range(len(captions))), (0, 0, 0)], dtype=np.uint8)
    tinted = Image.blend(photo, Image.fromarray(palette[places]), _MASK_OPACITY)
    picture = Image.composite(tinted, photo, Image.fromarray(places >= 0))
    for place, caption in enumerate(captions):
        rows, columns = np.nonzero(places == place)
        if len(rows):
            # A segment's centre may lie outside it, so its nearest pixel gets the caption.
            nearest = np.argmin(np.abs(rows - rows.mean()) + np.abs(columns - columns.mean()))
            _write(picture, (int(columns[nearest]), int(rows[nearest])), caption, _colour(place))
    return picture


def draw_depth(depth: torch.Tensor) -> Image.Image:
    """Draws the least value as black and the greatest as white, as transformers' pipeline does."""
    spread = float(depth.max() - depth.min()) or 1
    return as_image(((depth - depth.min()) / spread * 255).byte()[None])


def _colour(number: int) -> Colour:
    red, green, blue = (
        round(255 * level) for level in colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.7, 1)
    )
    return red, green, blue


def _text_height(picture: Image.Image) -> int:
    return max(round(_TEXT_HEIGHT * max(picture.size)), _LEAST_TEXT_PIXELS)


def _write(picture: Image.Image, corner: Sequence[int], text: str, background: Colour) -> None:
    """Writes a caption from this top left corner, or from as near to it as keeps it within the picture."""
    from PIL import ImageDraw, ImageFont

    canvas = ImageDraw.Draw(picture)
    font = ImageFont.load_default(_text_height(picture))
    text = f" {text} "
    *_, width, height = canvas.textbbox((0, 0), text, font)
    left = max(min(corner[0], picture.width - width), 0)
    top = max(min(corner[1], picture.height - height), 0)
    canvas.rectangle((left, top, left + width, top + height + 2), fill=background)
    canvas.text((left, top), text, "black", font)
