"""How a model's images are prepared, and what its classes are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import as_record, read_record
from ptekit.frontend.inspection.findings import Value
from ptekit.frontend.interface.image_steps import (
    INTERPOLATIONS,
    Crop,
    Resize,
    Size,
    Step,
    apply_steps,
    sizes_through,
    step_as_json,
    step_from_json,
)
from ptekit.frontend.interface.photos import MOST_PIXELS, read_photo

# The first has `crop` and `interpolation`. The second has `steps` or a `refusal` in their place.
PREPROCESSING = "ptekit_preprocessing_v1"
PREPROCESSING_IN_STEPS = "ptekit_preprocessing_v2"
LABELS = "ptekit_labels_v1"


@dataclass(frozen=True)
class Preprocessing:
    """A photo is brought to the input's size. Its pixels, from 0 to 1, then become `(pixel - mean) / std`."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    # The share of the photo's shorter side that is kept, around its middle. None stretches it to fit.
    crop: float | None = None
    interpolation: str = "bilinear"
    # What a processor does, where `crop` and `interpolation` cannot say it.
    steps: Sequence[Step] | None = None
    # Why no photo can be prepared as the model needs it.
    refusal: str | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Raises a TypeError or a ValueError."""
        given = cls(**values)
        mean = [float(number) for number in given.mean]
        std = [float(number) for number in given.std]
        if not (mean and std and all(std)) or given.interpolation not in INTERPOLATIONS:
            raise ValueError(f"it needs a mean, a std other than 0, and one of {', '.join(INTERPOLATIONS)}")
        if given.crop is not None and not 0.1 <= given.crop <= 10:
            raise ValueError("crop is a fraction, such as 0.875")
        if given.steps is None:
            return replace(given, mean=mean, std=std)
        if "crop" in values or "interpolation" in values:
            raise ValueError("give either steps, or crop and interpolation")
        return replace(given, mean=mean, std=std, steps=[step_from_json(each) for each in values["steps"]])

    def as_json(self) -> dict[str, Any]:
        if self.refusal:
            return {"refusal": self.refusal}
        scaling = {"mean": list(self.mean), "std": list(self.std)}
        if self.steps is None:
            return {**scaling, "crop": self.crop, "interpolation": self.interpolation}
        return {**scaling, "steps": [step_as_json(step) for step in self.steps]}

    @classmethod
    def stored_in(cls, file: PteFile) -> Self | None:
        key = PREPROCESSING_IN_STEPS if PREPROCESSING_IN_STEPS in file.named_data else PREPROCESSING
        return read_record(file, key, "preprocessing", cls.parse)

    def read(self, path: Path, value: Value) -> torch.Tensor:
        """Prepares a photo for an input. One of bytes gets the pixels as they are, with no mean or std."""
        shape = value.shape or []
        if len(shape) not in (3, 4) or shape[-3] not in (1, 3) or value.type.startswith(("int", "bool")):
            raise UsageError(f"{path} is no .npy file, and its input, {value.type}{shape}, is no image")
        if self.refusal:
            raise UsageError(
                f"cannot prepare {path} for this model: {self.refusal}. "
                "Prepare it with the model's own processor, and give the result as a .npy file"
            )
        channels, height, width = shape[-3:]
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise UsageError(f"the file's preprocessing is not for images of {channels} channels")
        steps = self._steps_to((height, width))
        if steps and isinstance(steps[0], Resize):
            # With twice the pixels that the resize gives, its filter hides that the photo was reduced.
            photo = read_photo(path, channels, enough=2 * max(height, width, steps[0].height, steps[0].width))
        else:
            photo = read_photo(path, channels)
        _check_fit(path, steps, photo.size, value)
        pixels = apply_steps(steps, photo.pixels, photo.size)
        if value.type != "uint8":
            pixels = self.normalized(pixels)
        batch = [1 if value.is_dynamic else size for size in shape[:-3]]
        return pixels.to(getattr(torch, value.type)).expand(*batch, *pixels.shape)

    def normalized(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels / 255 - torch.tensor(self.mean).view(-1, 1, 1)) / torch.tensor(self.std).view(-1, 1, 1)

    def _steps_to(self, size: Size) -> Sequence[Step]:
        if self.steps is not None:
            return self.steps
        if self.crop is None:
            return [Resize(*size, interpolation=self.interpolation)]
        # A crop such as 224 / 232 must give 232 back.
        height, width = (max(int(side / self.crop + 1e-6), 1) for side in size)
        return [Resize(height, width, "cover", interpolation=self.interpolation), Crop(*size, "half-even")]


def _check_fit(path: Path, steps: Sequence[Step], size: Size, value: Value) -> None:
    """Some processors keep a photo's proportions, so the size that they give depends on the photo."""
    sizes = sizes_through(steps, size)
    if any(height * width > MOST_PIXELS for height, width in sizes):
        raise UsageError(
            f"{path} is {size[0]}x{size[1]}, and resizing it would pass the limit of "
            f"{MOST_PIXELS // 10**6} megapixels"
        )
    *leading, most_height, most_width = value.shape or []
    height, width = sizes[-1]
    is_within = height <= most_height and width <= most_width
    if (height, width) == (most_height, most_width) or (value.is_dynamic and is_within):
        return
    described = ", then ".join(map(str, steps)) or "does not resize"
    needed = "x".join(map(str, [*leading, height, width]))
    raise UsageError(
        f"the model's processor {described}. That makes {path} {height}x{width}, and the file takes "
        f"{most_height}x{most_width}{' at most' if value.is_dynamic else ''}. "
        f"Export with --input {needed}, or with ranges that hold that size"
    )


def labels_in(file: PteFile) -> list[str]:
    return read_record(file, LABELS, "labels", lambda data: list(map(str, data))) or []


def as_named_data(preprocessing: Mapping[str, Any] | None, labels: Sequence[str] | None) -> dict[str, bytes]:
    try:
        settings = {} if preprocessing is None else Preprocessing.parse(preprocessing).as_json()
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad preprocessing: {error}") from error
    if labels is not None and (
        isinstance(labels, str | Mapping) or not all(isinstance(each, str) for each in labels)
    ):
        raise UsageError("labels must be a list of names, one for each class")
    key = PREPROCESSING if "crop" in settings else PREPROCESSING_IN_STEPS
    return as_record(key, settings) | as_record(LABELS, list(labels or ()))
