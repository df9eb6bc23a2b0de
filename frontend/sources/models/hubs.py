"""Models by name, from timm, torchvision and Hugging Face, each with inputs that suit it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.sources.models.architectures import declared_class, whole_model
from ptekit.frontend.sources.models.checkpoints import checking_timm, load_transformers
from ptekit.frontend.sources.models.hub_cards import (
    Card,
    ImageSize,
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

Loaded = tuple[torch.nn.Module, tuple[torch.Tensor, ...], Card]
_FRAMES = 16


@dataclass(frozen=True)
class _Request:
    name: str
    pretrained: bool
    dtype: torch.dtype
    image: ImageSize | None


def from_hub(
    hub: str, name: str, pretrained: bool, dtype: torch.dtype, image: ImageSize | None = None
) -> Loaded:
    """`image` is the size that photos are to be prepared for, if it is not the model's own."""
    with loading(hub, name, pretrained) as library:
        module, examples, card = HUBS[hub][1](library, _Request(name, pretrained, dtype, image))
    # Random weights know no classes.
    card = card if pretrained else Card(card.preprocessing)
    return module.eval(), tuple(x.to(dtype) if x.is_floating_point() else x for x in examples), card


def library_of(hub: str) -> Any:
    try:
        return import_module(package := HUBS[hub][0])
    except ImportError as error:
        raise UsageError(f"{hub}: models need {package}: install ptekit with its `models` extra") from error


@contextmanager
def loading(hub: str, name: str, pretrained: bool) -> Iterator[Any]:
    """Gives the hub's library, and explains its failures."""
    library = library_of(hub)
    # Random weights are the same each time, like everything else in the file.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            yield library
        except PtekitError:
            raise
        except Exception as error:
            hint = "\nTo export the architecture without its weights, pass --random-weights."
            is_download = pretrained and isinstance(error, OSError)
            raise UsageError(f"cannot load {hub}:{name}: {first_line(error)}{hint * is_download}") from error


def _timm(timm: Any, request: _Request) -> Loaded:
    with checking_timm(request.name):
        module = timm.create_model(request.name, pretrained=request.pretrained)
    example = torch.randn(1, *module.pretrained_cfg["input_size"])
    return module.to(request.dtype), (example,), timm_card(timm, module, request.image)


def _torchvision(torchvision: Any, request: _Request) -> Loaded:
    models = torchvision.models
    weights = models.get_model_weights(request.name).DEFAULT
    preparation = weights.transforms()
    size = (getattr(preparation, "crop_size", None) or getattr(preparation, "resize_size", None) or [224])[0]
    frames = [_FRAMES] if request.name.lower() in models.list_models(models.video) else []
    build = models.get_model_builder(request.name)
    # Even with no weights of its own, a segmentation model would download those of its backbone.
    backbone = {"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {}
    module = build(weights=weights if request.pretrained else None, **backbone)
    example = torch.randn(1, 3, *frames, size, size)
    return module.to(request.dtype), (example,), torchvision_card(weights, request.image)


def _hugging_face(transformers: Any, request: _Request) -> Loaded:
    name = request.name
    config = config_of(name)
    if request.pretrained:
        model = whole_model(transformers, name, config, request.dtype).eval()
    else:
        kind = declared_class(transformers, name, config) or transformers.AutoModel
        model = built(kind, name, config, False, request.dtype).eval()
    first = main_input(model)
    processor = None
    image = request.image
    if model.main_input_name == "pixel_values":
        processor = transformers_processor(transformers, name, config, first.shape[-3], image)
        if processor and processor.size and not image:
            first = image_example(model, first, processor.size)
            image = ImageSize((first.shape[-2], first.shape[-1]))
    inputs = example_inputs(model, first)
    card = transformers_card(config, processor, image)
    return by_position(model, list(inputs)), tuple(inputs.values()), card


def config_of(name: str) -> Any:
    """Reads the config of a transformers model. It refuses a model that only its own code can build."""
    with loading("hf", name, pretrained=False) as transformers:
        if not transformers.utils.is_peft_available() and Path(name, "adapter_config.json").is_file():
            raise UsageError(
                f"hf:{name} holds a PEFT adapter, whose weights transformers would leave out: "
                "install peft, or save the model after merge_and_unload()"
            )
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        # Many models that transformers has since taken in still come with their code, under the same names.
        is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        for auto_class, own in (settings.get("auto_map") or {}).items():
            is_model = auto_class == "AutoConfig" or auto_class.startswith("AutoModel")
            if is_model and not (is_known and hasattr(transformers, own.rpartition(".")[2])):
                raise UsageError(
                    f"hf:{name} is built by custom code ({own}), and ptekit runs no code from a model's "
                    "repository. If you trust it, load the model yourself in a FILE.py:FUNCTION"
                )
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def built(kind: Any, name: str, config: Any, pretrained: bool, dtype: torch.dtype) -> Any:
    """Builds a transformers class, or an Auto class's choice, with a checkpoint's weights or random ones.

    It refuses a checkpoint that does not fit. The checkpoint may have further parts, such as the head of
    another class. A pooler that it lacks is taken out, if the model runs without one.
    """
    if pretrained:
        loaded = load_transformers(kind, name, config, dtype)
        if loaded.misfit:
            raise loaded.misfit.error(f"hf:{name}", loaded.model)
        return loaded.model
    if hasattr(kind, "from_config"):
        return kind.from_config(config, dtype=dtype, trust_remote_code=False)
    return kind._from_config(config, dtype=dtype)


HUBS: dict[str, tuple[str, Callable[[Any, _Request], Loaded]]] = {
    "timm": ("timm", _timm),
    "torchvision": ("torchvision", _torchvision),
    "hf": ("transformers", _hugging_face),
}
