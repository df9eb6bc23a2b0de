"""Reads a hub model's image preprocessing and class labels, as the arguments of `ptekit.lower`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import first_line
from ptekit.frontend.records.image_steps import Crop, Pad, Resize, Size, Step
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.sources.models.descriptions import Description
from ptekit.frontend.sources.models.image_processors import ProcessorMatch, at_size, match_processor


@dataclass(frozen=True)
class Card:
    """What a hub says of a model: how its images are prepared, and what its classes are called."""

    preprocessing: dict[str, Any] | None = None
    labels: list[str] | None = None
    # torchvision's record of the weights. It has the library's own transform, which the module does not.
    weights: Any = None
    description: Description | None = None


@dataclass(frozen=True)
class ImageSize:
    """The height and width that the user asked for, in place of the model's own."""

    size: Size
    # With a dynamic height or width, `size` is the upper bound.
    is_dynamic: bool = False


def timm_card(timm: Any, module: Any, requested: ImageSize | None = None) -> Card:
    labels = module.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(index, labels.get(str(index), index)) for index in range(module.num_classes)]
    if not labels and (subset := timm.data.infer_imagenet_subset(module)):
        names = timm.data.ImageNetInfo(subset)
        labels = [names.index_to_description(index) for index in range(names.num_classes())]
    preprocessing = _timm_preprocessing(timm.data.resolve_model_data_config(module), requested)
    return Card(preprocessing.as_json(), list(map(str, labels)) if labels else None)


def _timm_preprocessing(config: Mapping[str, Any], requested: ImageSize | None) -> Preprocessing:
    """Returns the preprocessing of timm's evaluation transform for a data config."""
    mean = config["mean"]
    std = config["std"]
    interpolation = config["interpolation"]
    size = requested.size if requested else config["input_size"][1:]
    height, width = (math.floor(side / config["crop_pct"]) for side in size)
    fill = [0]
    if config["crop_mode"] == "squash":
        resize = Resize(height, width, interpolation=interpolation)
    elif config["crop_mode"] == "border":
        resize = Resize(height, width, fit="within", rounding="half-even", interpolation=interpolation)
        fill = [round(255 * channel_mean) for channel_mean in mean]
    elif height != width:
        resize = Resize(height, width, fit="cover", rounding="half-even", interpolation=interpolation)
    else:
        return Preprocessing(mean, std, config["crop_pct"], interpolation)
    return Preprocessing(mean, std, steps=[resize, Crop(size[0], size[1], rounding="half-even", fill=fill)])


def torchvision_card(weights: Any, requested: ImageSize | None = None) -> Card:
    transforms = weights.transforms()
    if type(transforms).__name__ == "OpticalFlow":
        preprocessing = Preprocessing(mean=[0.5], std=[0.5], steps=[])
    elif hasattr(transforms, "crop_size"):
        crop = transforms.crop_size[0] / transforms.resize_size[0]
        preprocessing = Preprocessing(transforms.mean, transforms.std, crop, transforms.interpolation.value)
    else:
        (side,) = transforms.resize_size
        resize = Resize(side, side, "cover", interpolation=transforms.interpolation.value)
        preprocessing = Preprocessing(transforms.mean, transforms.std, steps=[resize])
    if requested:
        preprocessing = at_size(preprocessing, requested.size, is_dynamic=requested.is_dynamic)
    return Card(preprocessing.as_json(), weights.meta.get("categories"), weights)


def detector_size(transform: Any) -> Size:
    """Returns the size at which a torchvision detector, which has this transform, sees a square photo."""
    width, height = transform.fixed_size or (transform.min_size[-1],) * 2
    return height, width


def detector_card(weights: Any, transform: Any, requested: ImageSize | None = None) -> Card:
    """Returns the card of a torchvision detector. It normalizes photos itself, so they are only fitted."""
    height, width = requested.size if requested else detector_size(transform)
    resize = Resize(height, width, resizer="torch-float", antialias=False)
    steps: list[Step] = [resize]
    if not transform.fixed_size:
        # The model keeps proportions, and pads with what it normalizes to 0.
        fill = [255 * channel_mean for channel_mean in transform.image_mean]
        steps = [replace(resize, fit="within", rounding="half-even"), Pad(height, width, fill)]
    return Card(Preprocessing(steps=steps).as_json(), weights.meta.get("categories"), weights)


def transformers_card(
    config: Any, processor: ProcessorMatch | None, requested: ImageSize | None = None
) -> Card:
    names = getattr(config, "id2label", None) or {}
    labels = [str(names.get(index, index)) for index in range(max(names, default=-1) + 1)]
    # transformers makes up LABEL_0, LABEL_1 and so on for classes that have no names.
    are_named = any(not label.startswith("LABEL_") for label in labels)
    preprocessing = processor.preprocessing if processor else None
    if preprocessing and requested:
        preprocessing = at_size(preprocessing, requested.size, is_dynamic=requested.is_dynamic)
    return Card(preprocessing.as_json() if preprocessing else None, labels if are_named else None)


def transformers_processor(
    transformers: Any, name: str, config: Any, channels: int, requested: ImageSize | None = None
) -> ProcessorMatch | None:
    """Loads a model's image processor, and finds the steps that match it.

    Returns None for a folder into which no image processor was saved.
    """
    is_timm_model = config.model_type == "timm_wrapper"
    if Path(name).is_dir() and not is_timm_model and not any(Path(name).glob("*processor_config.json")):
        return None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = "it is custom code" if "trust_remote_code" in str(error) else first_line(error)
        return ProcessorMatch(
            Preprocessing(refusal=f"its image processor could not be loaded at export ({cause})")
        )
    if is_timm_model:
        _, height, width = processor.data_config["input_size"]
        return ProcessorMatch(_timm_preprocessing(processor.data_config, requested), (height, width))
    return match_processor(processor, channels)
