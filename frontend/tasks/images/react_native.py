"""Fits a vision model to react-native-executorch, whose tasks give RGB images of one size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.records.image_steps import Crop, ReverseChannels
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.images.feeding import Feed


@dataclass(frozen=True)
class Adapter:
    """Turns a model's outputs into those that the runner's task expects."""

    names: Sequence[str]
    # It takes the model's outputs, and the image's height and width.
    convert: Callable[[Any, int, int], Any]


class _Adapted(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, adapter: Adapter | None, takes_bgr: bool) -> None:
        super().__init__()
        self.model = model
        self.convert = adapter.convert if adapter else None
        self.takes_bgr = takes_bgr

    def forward(self, pixel_values: torch.Tensor) -> Any:
        outputs = self.model(pixel_values.flip(1) if self.takes_bgr else pixel_values)
        *_, height, width = pixel_values.shape
        return self.convert(outputs, height, width) if self.convert else outputs


def adapted(model: torch.nn.Module, adapter: Adapter | None, feed: Feed) -> tuple[torch.nn.Module, Feed]:
    """Returns the method and its feed. The runner cannot reverse the channels, so the method does that."""
    preprocessing = feed.preprocessing
    require(feed.channels == 3, f"it does not take colour photos, as {REACT_NATIVE} gives them")
    require(not preprocessing.refusal, f"{preprocessing.refusal}, and nor can {REACT_NATIVE}")
    steps = preprocessing.steps or ()
    takes_bgr = ReverseChannels() in steps
    if takes_bgr:
        others = [step for step in steps if step != ReverseChannels()]
        preprocessing = replace(
            preprocessing, mean=preprocessing.mean[::-1], std=preprocessing.std[::-1], steps=others
        )
    return _Adapted(model, adapter, takes_bgr), replace(feed, preprocessing=preprocessing)


def advice(feed: Feed) -> str:
    """Returns the options that an app must give the runner, which computes `byte * alpha + beta`."""
    preprocessing = feed.preprocessing
    mean, std = (
        torch.tensor(values).double().expand(3) for values in (preprocessing.mean, preprocessing.std)
    )
    alpha, beta = (
        ", ".join(f"{number:.6g}" for number in row.tolist()) for row in (1 / 255 / std, 0 - mean / std)
    )
    is_cropped = any(isinstance(step, Crop) for step in preprocessing.steps_to(feed.size.usual))
    return (
        f"give {REACT_NATIVE} these options, since it reads none from the file: "
        f"resizeMode: '{'crop' if is_cropped else 'stretch'}', "
        f"normalizeOpts: {{ alpha: [{alpha}], beta: [{beta}] }}"
    )
