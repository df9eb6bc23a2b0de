"""Models by name, from timm, torchvision and Hugging Face, each with inputs that suit it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.hub_cards import Card, timm_card, torchvision_card, transformers_card

Loaded = tuple[torch.nn.Module, tuple[torch.Tensor, ...], Card]
_FRAMES = 16


def from_hub(hub: str, name: str, pretrained: bool, dtype: torch.dtype) -> Loaded:
    with loading(hub, name, pretrained) as library:
        module, examples, card = HUBS[hub][1](library, name, pretrained, dtype)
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


def _timm(timm: Any, name: str, pretrained: bool, dtype: torch.dtype) -> Loaded:
    module = timm.create_model(name, pretrained=pretrained)
    return module.to(dtype), (torch.randn(1, *module.pretrained_cfg["input_size"]),), timm_card(timm, module)


def _torchvision(torchvision: Any, name: str, pretrained: bool, dtype: torch.dtype) -> Loaded:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    preparation = weights.transforms()
    size = (getattr(preparation, "crop_size", None) or getattr(preparation, "resize_size", None) or [224])[0]
    frames = [_FRAMES] if name.lower() in torchvision.models.list_models(torchvision.models.video) else []
    build = torchvision.models.get_model_builder(name)
    # Even with no weights of its own, a segmentation model would download those of its backbone.
    backbone = {"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {}
    module = build(weights=weights if pretrained else None, **backbone)
    return module.to(dtype), (torch.randn(1, 3, *frames, size, size),), torchvision_card(weights)


def _hugging_face(transformers: Any, name: str, pretrained: bool, dtype: torch.dtype) -> Loaded:
    config = transformers.AutoConfig.from_pretrained(name)
    declared = (config.architectures or ["AutoModel"])[0]
    if hasattr(config, "use_cache"):
        config.use_cache = False
    kind = getattr(transformers, declared, transformers.AutoModel)
    model = built(kind, name, config, pretrained, dtype).eval()
    example = main_input(model)
    example = example.to(dtype) if example.is_floating_point() else example
    card = transformers_card(transformers, name, model)
    if _needs_decoder_tokens(model, example):
        tokens = token_ids(getattr(config, "decoder", config), torch.empty(1, 8, dtype=torch.int64))
        return FirstOutput(model, ("decoder_input_ids", "attention_mask")), (example, tokens), card
    return FirstOutput(model), (example,), card


def built(kind: Any, name: str, config: Any, pretrained: bool, dtype: torch.dtype) -> Any:
    if pretrained:
        return kind.from_pretrained(name, config=config, dtype=dtype)
    return (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)


def main_input(model: Any) -> torch.Tensor:
    """An example of a transformers model's first input."""
    config = getattr(model.config, "encoder", model.config)

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    if model.main_input_name == "pixel_values":
        size = setting("image_size") or 224
        frames = [config.num_frames] if setting("num_frames") else []
        return torch.randn(
            1, *frames, setting("num_channels") or 3, *([size] * 2 if isinstance(size, int) else size)
        )
    if model.main_input_name not in ("input_features", "input_values"):
        return token_ids(config, torch.empty(1, 32, dtype=torch.int64))
    if (bands := setting("num_mel_bins")) and (length := setting("max_source_positions")):
        # Its convolutions halve the frames.
        return torch.randn(1, bands, 2 * length)
    if bands := setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"):
        return torch.randn(1, setting("max_length") or 100, bands)
    # A second of sound.
    return torch.randn(1, 16_000)


@torch.no_grad()
def _needs_decoder_tokens(model: Any, example: torch.Tensor) -> bool:
    """Some encoder-decoders, such as BART, make their own from the encoder's."""
    if "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return False
    try:
        return example.is_floating_point() or model(example) is None
    except ValueError:
        return True


def token_ids(config: Any, like: torch.Tensor) -> torch.Tensor:
    """Varied, since equal tokens would hide a fault in attention."""
    count = getattr(config, "vocab_size", 2)
    return torch.randint(count, like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


class FirstOutput(torch.nn.Module):
    """A transformers model that returns its main result, the logits or the last hidden state, as a tensor."""

    def __init__(
        self, model: torch.nn.Module, others: tuple[str, ...] = ("attention_mask", "token_type_ids")
    ) -> None:
        super().__init__()
        # By name, since a language model's second argument is its cache.
        self.model, self.names = model, (str(model.main_input_name), *others)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if len(inputs) > len(self.names):
            raise UsageError(f"an hf: model takes up to these inputs: {', '.join(self.names)}")
        return self.model(**dict(zip(self.names, inputs, strict=False)))[0]


HUBS: dict[str, tuple[str, Callable[[Any, str, bool, torch.dtype], Loaded]]] = {
    "timm": ("timm", _timm),
    "torchvision": ("torchvision", _torchvision),
    "hf": ("transformers", _hugging_face),
}
