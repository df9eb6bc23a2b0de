"""How a model's images are prepared, and what its classes are called."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import as_record, read_record
from ptekit.frontend.inspection.findings import Value

PREPROCESSING, LABELS = "ptekit_preprocessing_v1", "ptekit_labels_v1"
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True)
class Preprocessing:
    """Pixels from 0 to 1 become `(pixel - mean) / std`, at the input's height and width."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    # The share of the photo's shorter side that is kept, around its middle. None stretches it to fit.
    crop: float | None = None
    interpolation: str = "bilinear"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Raises a TypeError or a ValueError."""
        given = cls(**values)
        mean, std = ([float(number) for number in numbers] for numbers in (given.mean, given.std))
        if not (mean and std and all(std)) or given.interpolation not in _INTERPOLATIONS:
            raise ValueError(f"it needs a mean, a std other than 0, and one of {', '.join(_INTERPOLATIONS)}")
        if given.crop is not None and not 0.1 <= given.crop <= 10:
            raise ValueError("crop is a fraction, such as 0.875")
        return cls(mean, std, given.crop, given.interpolation)

    @classmethod
    def stored_in(cls, file: PteFile) -> Self | None:
        return read_record(file, PREPROCESSING, "preprocessing", cls.parse)

    def read(self, path: Path, value: Value) -> torch.Tensor:
        """An input of bytes gets the pixels as they are."""
        shape = value.shape or []
        if len(shape) not in (3, 4) or shape[-3] not in (1, 3) or value.type.startswith(("int", "bool")):
            raise UsageError(f"{path} is no .npy file, and its input, {value.type}{shape}, is no image")
        if {len(self.mean), len(self.std)} - {1, shape[-3]}:
            raise UsageError(f"the file's preprocessing is not for images of {shape[-3]} channels")
        pixels = self._pixels(path, *shape[-3:])
        if value.type != "uint8":
            mean, std = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.std))
            pixels = ((pixels / 255 - mean) / std).to(getattr(torch, value.type))
        batch = [1 if value.is_dynamic else size for size in shape[:-3]]
        return pixels.expand(*batch, *pixels.shape)

    def _pixels(self, path: Path, channels: int, height: int, width: int) -> torch.Tensor:
        try:
            from PIL import Image, ImageOps
        except ImportError as error:
            raise UsageError("images need pillow: install ptekit with its `models` extra") from error
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
            # Converting would clip 16 bits to 8, and not scale them.
            image = image.point(lambda level: level / 257) if image.mode.startswith("I;16") else image
            image = image.convert("RGB" if channels == 3 else "L")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UsageError(f"cannot read {path} as an image: {first_line(error)}") from error
        method = Image.Resampling[self.interpolation.upper()]
        if self.crop is None:
            image = image.resize((width, height), method)
        else:
            scale = max(
                int(width / self.crop + 1e-6) / image.width, int(height / self.crop + 1e-6) / image.height
            )
            size = [int(side * scale + 1e-6) for side in image.size]
            left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
            image = image.resize((size[0], size[1]), method).crop((left, top, left + width, top + height))
        return torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1)


def labels_in(file: PteFile) -> list[str]:
    return read_record(file, LABELS, "labels", lambda data: list(map(str, data))) or []


def as_named_data(preprocessing: Mapping[str, Any] | None, labels: Sequence[str] | None) -> dict[str, bytes]:
    try:
        settings = None if preprocessing is None else asdict(Preprocessing.parse(preprocessing))
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad preprocessing: {error}") from error
    if labels is not None and (
        isinstance(labels, str | Mapping) or not all(isinstance(each, str) for each in labels)
    ):
        raise UsageError("labels must be a list of names, one for each class")
    return as_record(PREPROCESSING, settings) | as_record(LABELS, list(labels or ()))
