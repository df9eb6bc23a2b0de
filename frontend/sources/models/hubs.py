"""Loads models by name from timm, torchvision and Hugging Face, each with example inputs that suit it."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.eager.detectors import refuse_two_stages
from ptekit.frontend.sources.models.architectures import declared_class, load_with_head
from ptekit.frontend.sources.models.checkpoints import (
    checking_timm,
    load_transformers,
    refuse_gguf_or_adapter,
)
from ptekit.frontend.sources.models.descriptions import (
    describe_timm,
    describe_torchvision,
    describe_transformers,
)
from ptekit.frontend.sources.models.detector_weights import scale_like_trained
from ptekit.frontend.sources.models.hub_cards import (
    Card,
    ImageSize,
    detector_card,
    detector_size,
    timm_card,
    torchvision_card,
    transformers_card,
    transformers_processor,
)
from ptekit.frontend.sources.models.transformers_calls import (
    by_position,
    example_inputs,
    image_example,
    main_input,
)

# A model, its example inputs, and its card.
Loaded = tuple[torch.nn.Module, tuple[torch.Tensor, ...], Card]
_VIDEO_FRAMES = 16
_DEFAULT_IMAGE_SIDE = 224


@dataclass(frozen=True)
class _HubRequest:
    name: str
    pretrained: bool
    dtype: torch.dtype
    image: ImageSize | None


class _Hub(NamedTuple):
    package: str
    # This takes the imported package and the request.
    load: Callable[[Any, _HubRequest], Loaded]


def from_hub(
    hub: str, name: str, pretrained: bool, dtype: torch.dtype, image: ImageSize | None = None
) -> Loaded:
    """Loads a model. `image` is the size to prepare photos for, if it is not the model's own."""
    with loading_from_hub(hub, name, pretrained) as library:
        module, examples, card = HUBS[hub].load(library, _HubRequest(name, pretrained, dtype, image))
    if card.description:
        card = replace(card, description=replace(card.description, dtype=dtype_name(dtype)))
    if not pretrained:
        # Labels mean nothing with random weights.
        card = replace(card, labels=None)
    examples = tuple(example.to(dtype) if example.is_floating_point() else example for example in examples)
    return module.eval(), examples, card


def library_of(hub: str) -> Any:
    """Imports the library that loads a hub's models."""
    package = HUBS[hub].package
    try:
        return import_module(package)
    except ImportError as error:
        raise UsageError(f"{hub}: models need {package}: install ptekit with its `models` extra") from error


def classes_with_head(head: str) -> Any:
    """Maps transformers' config classes to its models with a head, such as "ObjectDetection"."""
    words = re.findall("[A-Z][a-z]+", head)
    return getattr(library_of("hf"), f"MODEL_FOR_{'_'.join(words).upper()}_MAPPING")


@contextmanager
def loading_from_hub(hub: str, name: str, pretrained: bool) -> Iterator[Any]:
    """Yields the hub's library, and turns its errors within the block into a UsageError."""
    library = library_of(hub)
    # Random weights are the same each time, like everything else in the file.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            yield library
        except PtekitError:
            raise
        except Exception as error:
            message = f"cannot load {hub}:{name}: {first_line(error)}"
            if pretrained and isinstance(error, OSError):
                message += "\nTo export the architecture without its weights, pass --random-weights."
            raise UsageError(message) from error


def _load_timm(timm: Any, request: _HubRequest) -> Loaded:
    with checking_timm(request.name):
        module = timm.create_model(request.name, pretrained=request.pretrained)
    example = torch.randn(1, *module.pretrained_cfg["input_size"])
    card = timm_card(timm, module, request.image)
    description = describe_timm(module, request.pretrained)
    return module.to(request.dtype), (example,), replace(card, description=description)


def _load_torchvision(torchvision: Any, request: _HubRequest) -> Loaded:
    models = torchvision.models
    weights = models.get_model_weights(request.name).DEFAULT
    transforms = weights.transforms()
    sides = getattr(transforms, "crop_size", None) or getattr(transforms, "resize_size", None)
    size = sides[0] if sides else _DEFAULT_IMAGE_SIDE
    frames = [_VIDEO_FRAMES] if request.name.lower() in models.list_models(models.video) else []
    build = models.get_model_builder(request.name)
    # Even with no weights of its own, a segmentation model would download those of its backbone.
    backbone = {"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {}
    module = build(weights=weights if request.pretrained else None, **backbone)
    if request.name.lower() in models.list_models(models.detection):
        refuse_two_stages(module)
        if not request.pretrained:
            scale_like_trained(module)
        card = detector_card(weights, module.transform, request.image)
        example = torch.rand(1, 3, *detector_size(module.transform))
    else:
        card = torchvision_card(weights, request.image)
        example = torch.randn(1, 3, *frames, size, size)
    description = describe_torchvision(models, request.name, weights, request.pretrained)
    return module.to(request.dtype), (example,), replace(card, description=description)


def _load_hugging_face(transformers: Any, request: _HubRequest) -> Loaded:
    name = request.name
    refuse_gguf_or_adapter(name)
    config = config_of(name)
    if request.pretrained:
        model = load_with_head(transformers, name, config, request.dtype).eval()
    else:
        model_class = declared_class(transformers, name, config) or transformers.AutoModel
        model = build_model(model_class, name, config, pretrained=False, dtype=request.dtype).eval()
    first = main_input(model)
    processor = None
    image = request.image
    if model.main_input_name == "pixel_values":
        processor = transformers_processor(transformers, name, config, first.shape[-3], image)
        if processor and processor.size and not image:
            first = image_example(model, first, processor.size)
            image = ImageSize((first.shape[-2], first.shape[-1]))
    inputs = example_inputs(model, first)
    description = describe_transformers(name, model, request.pretrained)
    card = replace(transformers_card(config, processor, image), description=description)
    return by_position(model, list(inputs)), tuple(inputs.values()), card


def config_of(name: str) -> Any:
    """Reads the config of a transformers model. It refuses a model that only its own code can build."""
    with loading_from_hub("hf", name, pretrained=False) as transformers:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        # Many models that have since become part of transformers still come with code of the same names.
        is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        for auto_class, custom_class in (settings.get("auto_map") or {}).items():
            is_model = auto_class == "AutoConfig" or auto_class.startswith("AutoModel")
            if is_model and not (is_known and hasattr(transformers, custom_class.rpartition(".")[2])):
                raise UsageError(
                    f"hf:{name} is built by custom code ({custom_class}), and ptekit runs no code "
                    "from a model's repository. If you trust it, load the model yourself "
                    "in a FILE.py:FUNCTION"
                )
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def build_model(model_class: Any, name: str, config: Any, pretrained: bool, dtype: torch.dtype) -> Any:
    """Builds a transformers class, or an Auto class's choice, with a checkpoint's weights or random ones.

    It refuses a checkpoint that does not fit. The checkpoint may have further parts, such as the head of
    another class. A pooler that it lacks is removed, if the model runs without one.
    """
    if pretrained:
        loaded = load_transformers(model_class, name, config, dtype)
        if loaded.mismatch:
            raise loaded.mismatch.error(f"hf:{name}", loaded.model)
        return loaded.model
    if hasattr(model_class, "from_config"):
        return model_class.from_config(config, dtype=dtype, trust_remote_code=False)
    return model_class._from_config(config, dtype=dtype)


HUBS = {
    "timm": _Hub("timm", _load_timm),
    "torchvision": _Hub("torchvision", _load_torchvision),
    "hf": _Hub("transformers", _load_hugging_face),
}
