"""Turns a folder of photos into calibration calls, prepared as `ptekit run` will prepare them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.sources.inputs.datasets import Kind, read_dataset
from ptekit.frontend.sources.inputs.images import is_image, read_image

# More would take memory and time, and would hardly change a range or a scale.
_MOST_PHOTOS = 256
_NO_IMAGE = "photos calibrate only a model whose one input is an image: give a .npy or a .npz file"


def list_photos(folder: Path) -> list[Path]:
    """Returns the photos in a folder and its subfolders, or an even spread of them if they are many."""
    paths = [item.value for item in read_dataset(folder, [Kind.PHOTO]).items]
    return paths[:: math.ceil(len(paths) / _MOST_PHOTOS)]


def calls_on_photos(
    paths: Sequence[Path], examples: Sequence[Any], settings: Mapping[str, Any] | None, *, is_dynamic: bool
) -> list[torch.Tensor]:
    """Returns an input like the one example for each photo. `settings` are the model's preprocessing."""
    if len(examples) != 1 or not torch.is_tensor(examples[0]):
        raise UsageError(_NO_IMAGE)
    (example,) = examples
    declared = Value(dtype_name(example.dtype), list(example.shape), is_dynamic)
    if not is_image(declared):
        raise UsageError(_NO_IMAGE)
    if settings is None and declared.type != "uint8":
        # Ranges from pixels on another scale would be wrong, and nothing would show it.
        raise UsageError(
            "the model does not say how its photos are prepared: "
            "prepare them as your app does, and calibrate on those in a .npy file"
        )
    preprocessing = Preprocessing.parse(settings or {})
    calls = []
    for number, path in enumerate(paths, start=1):
        announce(f"reading photo {number} of {len(paths)}")
        image = read_image(path, preprocessing, declared)
        calls.append(image.expand(*example.shape[:-3], *image.shape[-3:]).contiguous())
    return calls
