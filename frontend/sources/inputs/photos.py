"""Decodes a photo to what a viewer shows: upright, opaque, and in 8 bits."""

from __future__ import annotations

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.patches import PIXEL_LIMIT
from ptekit.frontend.records.image_steps import as_tensor

if TYPE_CHECKING:
    from PIL import Image

MOST_PIXELS = 250_000_000
# A photo of more than `_LARGE_PIXELS` is decoded with its sides divided by `_REDUCTION`, if that is enough.
_LARGE_PIXELS = 64_000_000
_REDUCTION = 4
# EPS is a program, which Pillow would give to Ghostscript. IPTC can hold a file of any other format.
_REFUSED_FORMATS = ("EPS", "IPTC")
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC_INTERPRETATION = 262
_TIFF_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class Photo:
    # The pixels as uint8, by channel, row and column.
    pixels: torch.Tensor
    # The height and width at full resolution. `pixels` is smaller if a large photo was reduced.
    size: tuple[int, int]


def read_photo(path: Path, channels: int, enough: int = MOST_PIXELS) -> Photo:
    """Decodes a photo. A large one may be reduced, as long as each side keeps `enough` pixels."""
    try:
        import pillow_heif
        from PIL import Image, UnidentifiedImageError
    except ImportError as error:
        raise UsageError(
            "images need pillow and pillow-heif: install ptekit with its `models` extra"
        ) from error
    pillow_heif.register_heif_opener()
    Image.init()
    formats = [name for name in Image.ID if name not in _REFUSED_FORMATS]
    too_large = UsageError(f"{path} has more than {MOST_PIXELS // 10**6} megapixels, which is the limit")
    try:
        with (
            PIXEL_LIMIT.applied(MOST_PIXELS),
            Image.open(path, "r", formats) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            return _decoded(image, channels, enough)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise UsageError(
            f"cannot read {path} as an image: Pillow does not know its format. "
            "JPEG, HEIC, PNG, WebP and TIFF will do, but not a TIFF with colours in floats"
        ) from error
    except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {path} as an image: {first_line(error)}") from error


def _decoded(image: Image.Image, channels: int, enough: int) -> Photo:
    from PIL import ImageOps

    width, height = image.size
    is_reduced = width * height > _LARGE_PIXELS and min(width, height) // _REDUCTION >= enough
    if is_reduced:
        # JPEG's decoder can scale down while it decodes.
        image.draft(None, (width // _REDUCTION, height // _REDUCTION))
    ImageOps.exif_transpose(image, in_place=True)
    was_rotated = (image.width > image.height) != (width > height)
    if was_rotated:
        width, height = height, width
    image = _opaque(_in_eight_bits(image))
    image = _in_colour_mode(image, "RGB" if channels == 3 else "L")
    if is_reduced and image.size == (width, height):
        image = image.reduce(_REDUCTION)
    return Photo(as_tensor(image), (height, width))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales greyscale of more than 8 bits, which Pillow's conversions would clip.

    Pillow scales deep colour itself.
    """
    from PIL import Image

    tags = getattr(image, "tag_v2", {})
    if image.mode == "F":
        white = 1
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        white = 2 ** tags.get(_TIFF_BITS_PER_SAMPLE, [16])[0] - 1
    elif image.mode == "I":
        raise ValueError("its pixels are signed or 32-bit integers, which do not say what white is")
    else:
        return image
    values = np.asarray(image)
    levels = (values.astype(np.float32) * (255 / white)).round()
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise ValueError(
            f"its pixels go from {values.min():g} to {values.max():g}, and must be from 0 to {white}"
        )
    if tags.get(_TIFF_PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels.astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """Composites a transparent image over white."""
    from PIL import Image

    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _in_colour_mode(image: Image.Image, mode: str) -> Image.Image:
    """Converts an image to one of Pillow's modes.

    CMYK goes through its colour profile, without which it has no defined colours. The profile of an RGB photo
    is ignored, as it is in the models' libraries.
    """
    from PIL import ImageCms

    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        source_profile = ImageCms.ImageCmsProfile(BytesIO(profile))
        # A conversion from RGB may have left the earlier profile in the file.
        if source_profile.profile.xcolor_space.strip() == "CMYK":
            try:
                transform = ImageCms.buildTransform(
                    source_profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB"
                )
            except ImageCms.PyCMSError as error:
                raise ValueError(f"its colour profile is damaged: {error}") from error
            image = transform.apply(image)
    if image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
