"""States the steps by which `ptekit run` prepares a photo for a program."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ptekit.frontend.records.contents import Method, Value
from ptekit.frontend.records.image_steps import step_as_json
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.processing.photos import DecodePhoto, Normalize, PhotoInput, UnknownPhotoSteps
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.inputs.images import is_image


def photo_steps(records: Records, methods: Sequence[Method]) -> list[dict[str, Any]]:
    """Returns the steps for each image input of the first method that has any."""
    preprocessing = records.preprocessing
    if preprocessing is None:
        return []
    if preprocessing.refusal:
        return [UnknownPhotoSteps(preprocessing.refusal).as_json()]
    # A batch of one with rows of embeddings would pass for a grey photo, so inputs with a batch come first.
    for rank in (4, 3):
        for method in methods:
            steps = []
            for name, value in zip(records.signature(method).input_names, method.inputs, strict=True):
                if is_image(value) and len(value.shape or ()) == rank:
                    steps += [*_steps_to(value, preprocessing), PhotoInput(method.name, name).as_json()]
            if steps:
                return steps
    return [UnknownPhotoSteps("no input of the program is a single photo").as_json()]


def _steps_to(declared: Value, preprocessing: Preprocessing) -> list[dict[str, Any]]:
    *_, channels, height, width = declared.shape or []
    steps = [DecodePhoto(channels).as_json()]
    # A manifest has every setting, also those that a program's record leaves out.
    steps += [step_as_json(step) | asdict(step) for step in preprocessing.steps_to((height, width))]
    if declared.type != "uint8":
        mean = _for_each_channel(preprocessing.mean, channels)
        std = _for_each_channel(preprocessing.std, channels)
        steps.append(Normalize(mean, std).as_json())
    return steps


def _for_each_channel(numbers: Sequence[float], channels: int) -> list[float]:
    return list(numbers) * channels if len(numbers) == 1 else list(numbers)
