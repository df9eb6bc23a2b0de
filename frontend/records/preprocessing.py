"""How a model's images are prepared, and what its classes are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.records import as_record
from ptekit.frontend.records.image_steps import (
    INTERPOLATIONS,
    Crop,
    Resize,
    Size,
    Step,
    step_as_json,
    step_from_json,
)

# A record under this key has `crop` and `interpolation`.
CROP_KEY = "ptekit_preprocessing_v1"
# A record under this key has `steps` or a `refusal` in their place.
STEPS_KEY = "ptekit_preprocessing_v2"
LABELS_KEY = "ptekit_labels_v1"


@dataclass(frozen=True)
class Preprocessing:
    """How a photo is resized to an input, and normalized from 0 to 1 by `(pixel - mean) / std`."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    # The fraction of the photo's shorter side that a centre crop keeps. With None, it is stretched to fit.
    crop: float | None = None
    interpolation: str = "bilinear"
    # A processor's steps, for when `crop` and `interpolation` cannot describe them.
    steps: Sequence[Step] | None = None
    # The reason why no photo can be prepared as the model needs it, if there is one.
    refusal: str | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Parses what `as_json` gave, or a user's settings. Raises a TypeError or a ValueError."""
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
        return replace(given, mean=mean, std=std, steps=[step_from_json(step) for step in values["steps"]])

    def as_json(self) -> dict[str, Any]:
        if self.refusal:
            return {"refusal": self.refusal}
        scaling = {"mean": list(self.mean), "std": list(self.std)}
        if self.steps is None:
            return {**scaling, "crop": self.crop, "interpolation": self.interpolation}
        return {**scaling, "steps": [step_as_json(step) for step in self.steps]}

    def normalized(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels / 255 - torch.tensor(self.mean).view(-1, 1, 1)) / torch.tensor(self.std).view(-1, 1, 1)

    def steps_to(self, size: Size) -> Sequence[Step]:
        """Returns the steps that prepare a photo for an input of this size."""
        if self.steps is not None:
            return self.steps
        if self.crop is None:
            return [Resize(*size, interpolation=self.interpolation)]
        # The 1e-6 makes a crop such as 224 / 232 give 232 back.
        height, width = (max(int(side / self.crop + 1e-6), 1) for side in size)
        return [Resize(height, width, "cover", interpolation=self.interpolation), Crop(*size, "half-even")]


def as_named_data(preprocessing: Mapping[str, Any] | None, labels: Sequence[str] | None) -> dict[str, bytes]:
    """Validates the preprocessing and the labels, and returns their records."""
    try:
        settings = {} if preprocessing is None else Preprocessing.parse(preprocessing).as_json()
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad preprocessing: {error}") from error
    if labels is not None:
        is_list = not isinstance(labels, str | Mapping)
        if not (is_list and all(isinstance(label, str) for label in labels)):
            raise UsageError("labels must be a list of names, one for each class")
    key = CROP_KEY if "crop" in settings else STEPS_KEY
    return as_record(key, settings) | as_record(LABELS_KEY, list(labels or ()))
