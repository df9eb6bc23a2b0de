"""Loads a vision model with a task's head, and wraps it as a function of one image."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.sources.models.hubs import classes_with_head, library_of
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.images.patches import sizes_kept_dynamic


def load_model(source: TaskModel, heads: Sequence[str]) -> Any:
    """Returns the model with the first of these heads that its family has, as in "ObjectDetection"."""
    config = source.config
    for head in heads:
        auto_class = getattr(library_of("hf"), f"AutoModelFor{head}")
        classes = classes_with_head(head)
        if type(config) not in classes:
            continue
        if not (source.is_named or isinstance(source.given, classes[type(config)])):
            kind = type(source.given).__name__
            raise Refusal(f"it is a {kind}, which has no head for this: load it with {auto_class.__name__}")
        model = source.model(auto_class)
        model.config.return_dict = True
        return model
    raise Refusal(f"transformers has no AutoModelFor{heads[0]} for it")


def settings_for_other_sizes(model: Any) -> dict[str, bool]:
    """Returns the arguments with which a model takes a size other than the one that it was trained at."""
    setting = "interpolate_pos_encoding"
    return {setting: True} if setting in inspect.signature(model.forward).parameters else {}


class ImageModel(torch.nn.Module):
    """Returns the named outputs of a transformers model for an image. `settings` are further arguments."""

    def __init__(self, model: Any, names: Sequence[str], settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)
        self.settings = dict(settings)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        is_dynamic = isinstance(pixel_values.shape[-1], torch.SymInt)
        with sizes_kept_dynamic(self.model) if is_dynamic else nullcontext():
            outputs = self.model(pixel_values=pixel_values, **self.settings)
        tensors = tuple(outputs[name] for name in self.names)
        return tensors[0] if len(tensors) == 1 else tensors
