"""Loads the MODEL argument of a command."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.sources.models.archives import load_archive
from ptekit.frontend.sources.models.checkpoints import STATE_DICT_ADVICE
from ptekit.frontend.sources.models.hub_cards import Card, ImageSize
from ptekit.frontend.sources.models.hubs import HUBS, from_hub
from ptekit.frontend.sources.models.input_specs import InputSpec, dynamic_shapes
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.sources.models.tied_axes import tie_axes
from ptekit.frontend.sources.models.transformers_calls import ByPosition, token_ids

_MODEL_SYNTAX = "FILE.pt2, FILE.py:FUNCTION, timm:NAME, torchvision:NAME or hf:NAME"
_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class LoadedModel:
    source: torch.nn.Module | ExportedProgram | TaskModel
    example_inputs: Any = None
    dynamic_shapes: Any = None
    card: Card = Card()  # noqa: RUF009


def load_model(
    name: str, inputs: Sequence[InputSpec] = (), *, pretrained: bool = True, dtype: torch.dtype | None = None
) -> LoadedModel:
    """Loads the model that `name` stands for. `inputs`, if any, replace its own example inputs."""
    prefix, _, rest = name.partition(":")
    file, _, function = name.rpartition(":")
    if prefix in HUBS and rest:
        module, examples, card = from_hub(
            prefix, rest, pretrained, dtype or torch.float32, _image_size(inputs)
        )
        model = LoadedModel(module, examples, card=card)
    elif dtype or not pretrained:
        flag = "--dtype" if dtype else "--random-weights"
        raise UsageError(f"{flag} is for timm:, torchvision: and hf: models")
    elif name.lower().endswith(".pt2"):
        if inputs:
            raise UsageError(f"{name} has its input shapes already: leave out --input")
        _check_file(Path(name))
        model = LoadedModel(load_archive(Path(name)))
    elif file.endswith(".py"):
        model = _from_function(Path(file), function)
    elif name.lower().endswith(_WEIGHT_FILES):
        _check_file(Path(name))
        raise UsageError(
            f"{name} is no exported program. If it is a state dict, "
            f"{STATE_DICT_ADVICE}, in a FILE.py:FUNCTION"
        )
    else:
        raise UsageError(f"cannot tell what model {name!r} is: give {_MODEL_SYNTAX}")
    return _with_inputs(model, inputs) if inputs else model


def _image_size(inputs: Sequence[InputSpec]) -> ImageSize | None:
    """Returns the last two axes of the first input, if it has enough axes to be an image."""
    if not inputs or len(inputs[0].shape) < 3:
        return None
    *leading, height, width = inputs[0].shape
    return ImageSize((height, width), is_dynamic=any(axis >= len(leading) for axis in inputs[0].least))


def _with_inputs(model: LoadedModel, inputs: Sequence[InputSpec]) -> LoadedModel:
    module = model.source
    assert isinstance(module, torch.nn.Module)
    examples = tuple(spec.example(seed) for seed, spec in enumerate(inputs))
    if isinstance(module, ByPosition):
        if len(examples) > len(module.names):
            raise UsageError(f"this hf: model takes up to these inputs: {', '.join(module.names)}")
        if not examples[0].is_floating_point():
            examples = (token_ids(module.model.config, examples[0]), *examples[1:])
    tie_axes(module, inputs, examples)
    return LoadedModel(module, examples, dynamic_shapes(inputs, examples), model.card)


def _from_function(path: Path, name: str) -> LoadedModel:
    """Imports a Python file, and calls its function `name` for a module and example inputs."""
    _check_file(path)
    spec = importlib.util.spec_from_file_location(f"ptekit_model_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise UsageError(f"cannot import {path}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # As with `python FILE.py`, the file can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, name, None)):
            raise UsageError(f"{path} has no function {name!r}")
        result = getattr(module, name)()
    except PtekitError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path}:{name} failed: {first_line(error)}") from error
    if isinstance(result, tuple | list) and result and isinstance(result[0], dict):
        raise UsageError(f"{path}:{name} returns a state dict: {STATE_DICT_ADVICE}")
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], torch.nn.Module)):
        raise UsageError(f"{path}:{name} must return a module and a tuple of example inputs")
    return LoadedModel(*result)


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
