"""Loads a model's image processor, records it in the file, and rebuilds it from there."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.verdict import require
from ptekit.frontend.records.image_steps import as_image
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of, loading_from_hub
from ptekit.frontend.sources.models.task_model import TaskModel


def load_processor(source: TaskModel, recorded: TaskRecord | None) -> Any:
    """Returns the processor that was given, or the model's own, or else the one that a file records."""
    given = source.given_processor
    if given is not None and not isinstance(given, str | os.PathLike):
        processor = getattr(given, "image_processor", given)
        if not isinstance(processor, library_of("hf").BaseImageProcessor):
            raise UsageError(f"the processor must be an image processor, and not a {type(given).__name__}")
        return processor
    name = os.fspath(given).removeprefix("hf:") if given else source.name
    if _may_have_processor(name, source.config):
        with loading_from_hub("hf", name, pretrained=False) as transformers:
            return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if recorded and not given:
        return recorded_processor(recorded)
    raise UsageError(
        f"{name or 'the model'} has no image processor, which says how its photos are prepared: "
        "save one into its folder, or give one as the processor"
    )


def _may_have_processor(name: str, config: Any) -> bool:
    if not name:
        return False
    # The settings of a timm model's processor are in its config.
    is_timm_model = config.model_type == "timm_wrapper"
    return is_timm_model or not Path(name).is_dir() or any(Path(name).glob("*processor_config.json"))


def processor_record(processor: Any) -> dict[str, Any]:
    return {"class": type(processor).__name__, "settings": json.loads(processor.to_json_string())}


def recorded_processor(record: TaskRecord) -> Any:
    """Rebuilds a file's processor. The file can name only one of transformers' own image processors."""
    transformers = library_of("hf")
    described = record.settings["processor"]
    name = described["class"]
    try:
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.BaseImageProcessor):
            raise TypeError("that is no image processor")
        return kind.from_dict(described["settings"])
    except Exception as error:
        raise UsageError(
            f"cannot build the file's {name!r} with transformers: {first_line(error)}"
        ) from error


def process(processor: Any, pixels: torch.Tensor) -> Mapping[str, Any]:
    """Returns the inputs that transformers' pipeline gives a model for a photo."""
    return processor(images=[as_image(pixels)], return_tensors="pt")


def require_one_image(processor: Any, inputs: Mapping[str, Any]) -> None:
    """Refuses a processor whose result for a photo is more than one image."""
    name = type(processor).__name__
    images = inputs["pixel_values"]
    require(images.dim() == 4 and len(images) == 1, f"its {name} makes several images of a photo")
    require(
        "pixel_mask" not in inputs or bool(inputs["pixel_mask"].all()),
        f"its {name} pads photos (do_pad), and the model needs the pixel_mask that marks the padding",
    )
