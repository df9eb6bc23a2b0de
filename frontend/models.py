"""Loads the MODEL argument of a command."""

import importlib.util
import inspect
import json
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.input_specs import InputSpec, dynamic_shapes
from ptekit.frontend.tracing.eager import as_module, copied, run_eagerly, state_restored
from ptekit.frontend.tracing.methods import LOAD_IT

_FORMS = "FILE.pt2, FILE.py:FUNCTION, timm:NAME, torchvision:NAME or hf:NAME"
_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class Model:
    source: torch.nn.Module | ExportedProgram
    example_inputs: Any = None
    dynamic_shapes: Any = None

    def run_example(self) -> tuple[Any, Any]:
        """The example inputs and eager's outputs for them."""
        module, inputs = as_module(self.source, self.example_inputs)
        # The model may write to its inputs, and return its state.
        with state_restored(module):
            return inputs, copied(run_eagerly(module, *copied(inputs)))


def load_model(
    name: str, inputs: Sequence[InputSpec] = (), *, pretrained: bool = True, dtype: torch.dtype | None = None
) -> Model:
    """`inputs`, if any, replace the model's own example inputs."""
    prefix, _, rest = name.partition(":")
    file, _, function = name.rpartition(":")
    if prefix in _HUBS and rest:
        model = _from_hub(prefix, rest, pretrained, dtype or torch.float32)
    elif dtype or not pretrained:
        raise UsageError(
            f"{'--dtype' if dtype else '--random-weights'} is for timm:, torchvision: and hf: models"
        )
    elif name.lower().endswith(".pt2"):
        if inputs:
            raise UsageError(f"{name} has its input shapes already: leave out --input")
        model = _from_archive(Path(name))
    elif file.endswith(".py"):
        model = _from_function(Path(file), function)
    elif name.lower().endswith(_WEIGHT_FILES):
        _check_file(Path(name))
        raise UsageError(
            f"{name} is no exported program. If it is a state dict, {LOAD_IT}, in a FILE.py:FUNCTION"
        )
    else:
        raise UsageError(f"cannot tell what model {name!r} is: give {_FORMS}")
    examples = tuple(spec.example(seed) for seed, spec in enumerate(inputs))
    if examples and isinstance(model.source, _FirstOutput) and not examples[0].is_floating_point():
        examples = (_token_ids(model.source.model.config, examples[0]), *examples[1:])
    return Model(model.source, examples, dynamic_shapes(inputs, examples)) if inputs else model


def _from_archive(path: Path) -> Model:
    _check_file(path)
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not an archive from torch.export.save, or it is cut short")
    try:
        return Model(torch.export.load(path))
    except Exception as error:
        raise UsageError(
            f"cannot load {path} as an exported program: {_archive_fault(path) or first_line(error)}"
        ) from error


def _archive_fault(path: Path) -> str | None:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return f"torch.save wrote it. If it is a state dict, {LOAD_IT}, in a FILE.py:FUNCTION"
        name = next(
            name for name in archive.namelist() if re.search(r"models/.*json$|exported_program.json$", name)
        )
        writer = json.loads(archive.read(name)).get("torch_version", "")
        if writer.split(".")[:2] != torch.__version__.split(".")[:2]:
            writer = writer or "of another version"
            return f"torch {writer} wrote it, and this is {torch.__version__}. Export it again"
    return None


def _from_function(path: Path, name: str) -> Model:
    _check_file(path)
    spec = importlib.util.spec_from_file_location(f"ptekit_model_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise UsageError(f"cannot import {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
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
        raise UsageError(f"{path}:{name} returns a state dict: {LOAD_IT}")
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], torch.nn.Module)):
        raise UsageError(f"{path}:{name} must return a module and a tuple of example inputs")
    return Model(*result)


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")


def _from_hub(hub: str, name: str, pretrained: bool, dtype: torch.dtype) -> Model:
    package, load = _HUBS[hub]
    try:
        library = import_module(package)
    except ImportError as error:
        raise UsageError(f"{hub}: models need {package}: install ptekit with its `models` extra") from error
    # Random weights are the same each time, like everything else in the file.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            module, example = load(library, name, pretrained, dtype)
        except PtekitError:
            raise
        except Exception as error:
            is_download = pretrained and isinstance(error, OSError)
            hint = (
                "\nTo export the architecture without its weights, pass --random-weights."
                if is_download
                else ""
            )
            raise UsageError(f"cannot load {hub}:{name}: {first_line(error)}{hint}") from error
    return Model(module.eval(), (example.to(dtype) if example.is_floating_point() else example,))


def _timm(timm: Any, name: str, pretrained: bool, dtype: torch.dtype) -> tuple[torch.nn.Module, torch.Tensor]:
    module = timm.create_model(name, pretrained=pretrained)
    return module.to(dtype), torch.randn(1, *module.pretrained_cfg["input_size"])


def _torchvision(
    torchvision: Any, name: str, pretrained: bool, dtype: torch.dtype
) -> tuple[torch.nn.Module, torch.Tensor]:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    size = getattr(weights.transforms(), "crop_size", [224])[0]
    build = torchvision.models.get_model_builder(name)
    # Even with no weights of its own, a segmentation model would download those of its backbone.
    backbone = {"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {}
    module = build(weights=weights if pretrained else None, **backbone)
    return module.to(dtype), torch.randn(1, 3, size, size)


def _hugging_face(
    transformers: Any, name: str, pretrained: bool, dtype: torch.dtype
) -> tuple[torch.nn.Module, torch.Tensor]:
    config = transformers.AutoConfig.from_pretrained(name)
    declared = (config.architectures or ["AutoModel"])[0]
    kind = getattr(transformers, declared, transformers.AutoModel)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    module = (
        kind.from_pretrained(name, config=config, dtype=dtype)
        if pretrained
        else kind._from_config(config, dtype=dtype)
    )
    if module.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        example = torch.randn(1, getattr(config, "num_channels", 3), size, size)
    else:
        example = _token_ids(config, torch.empty(1, 32, dtype=torch.int64))
    return _FirstOutput(module), example


def _token_ids(config: Any, like: torch.Tensor) -> torch.Tensor:
    """Varied, since equal tokens would hide a fault in attention."""
    count = getattr(config, "vocab_size", 2)
    return torch.randint(count, like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


class _FirstOutput(torch.nn.Module):
    """A transformers model that returns its main result, the logits or the last hidden state, as a tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        # By name, since a language model's second argument is its cache.
        names = (str(self.model.main_input_name), "attention_mask", "token_type_ids")
        if len(inputs) > len(names):
            raise UsageError(f"an hf: model takes up to these inputs: {', '.join(names)}")
        return self.model(**dict(zip(names, inputs, strict=False)))[0]


_HUBS: dict[
    str, tuple[str, Callable[[Any, str, bool, torch.dtype], tuple[torch.nn.Module, torch.Tensor]]]
] = {
    "timm": ("timm", _timm),
    "torchvision": ("torchvision", _torchvision),
    "hf": ("transformers", _hugging_face),
}
