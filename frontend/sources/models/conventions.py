"""What a model's own library says of a model with no task: how inputs are prepared, and if it classifies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ptekit.frontend.records.image_steps import as_image
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.inputs.photos import read_photo
from ptekit.frontend.sources.models.hub_cards import Card
from ptekit.frontend.sources.models.hubs import library_of, loading_from_hub
from ptekit.frontend.sources.models.tokenizer import load_tokenizer
from ptekit.frontend.sources.models.transformers_calls import ByPosition

_KIND_BY_MAIN_INPUT = {
    "pixel_values": Kind.PHOTO,
    "input_ids": Kind.TEXT,
    "input_values": Kind.RECORDING,
    "input_features": Kind.RECORDING,
}


@dataclass(frozen=True)
class Preprocessor:
    """A library's own way of making tensors from a text, or from the path of a photo or a recording."""

    name: str
    # It returns a batch of one for each input, by transformers' names. The main input comes first.
    prepare: Callable[[Any], Mapping[str, torch.Tensor]]
    # What fills the end of a main input that is too short.
    padding: int = 0


@dataclass(frozen=True)
class Conventions:
    # The kind of data that the library prepares for the model, if any.
    kind: Kind | None = None
    # It takes the number of channels in a photo, and raises a UsageError if the model has no preprocessor.
    load_preprocessor: Callable[[int], Preprocessor] | None = None
    is_classifier: bool = False


def conventions_of(module: Any, card: Card) -> Conventions:
    """Returns the conventions of a model from timm, torchvision or transformers. Any other has none."""
    model = module.model if isinstance(module, ByPosition) else module
    if card.weights is not None:
        transform = card.weights.transforms()
        return Conventions(
            Kind.PHOTO,
            lambda channels: _for_photos("torchvision's transform", transform, channels),
            is_classifier=type(transform).__name__.endswith("Classification"),
        )
    if hasattr(model, "pretrained_cfg"):
        return Conventions(
            Kind.PHOTO,
            lambda channels: _for_photos("timm's transform", _timm_transform(model), channels),
            is_classifier=bool(getattr(model, "num_classes", 0)),
        )
    if kind := _KIND_BY_MAIN_INPUT.get(getattr(model, "main_input_name", "")):
        return Conventions(
            kind,
            lambda channels: _from_transformers(model.name_or_path, kind, channels),
            is_classifier="Classification" in type(model).__name__,
        )
    return Conventions()


def are_logits(outputs: list[Any], conventions: Conventions, labels: Sequence[str]) -> bool:
    """Says whether the outputs are one tensor of scores, with a class at each index of its last axis."""
    if len(outputs) != 1 or not torch.is_tensor(outputs[0]):
        return False
    (scores,) = outputs
    if not scores.is_floating_point() or scores.dim() not in (1, 2, 3) or scores.shape[-1] < 2:
        return False
    return conventions.is_classifier or scores.shape[-1] == len(labels)


def _timm_transform(model: Any) -> Any:
    data = library_of("timm").data
    return data.create_transform(**data.resolve_model_data_config(model))


def _for_photos(name: str, transform: Callable[[Any], torch.Tensor], channels: int) -> Preprocessor:
    return Preprocessor(name, lambda path: {"pixel_values": transform(_image(path, channels))[None]})


def _from_transformers(name: str, kind: Kind, channels: int) -> Preprocessor:
    if kind is Kind.TEXT:
        tokenizer = load_tokenizer(name, name or "the model")
        return Preprocessor(
            f"transformers' {type(tokenizer).__name__}",
            lambda text: tokenizer(text, return_tensors="pt", verbose=False),
            padding=tokenizer.pad_token_id or 0,
        )
    with loading_from_hub("hf", name, pretrained=False) as transformers:
        loader = transformers.AutoImageProcessor if kind is Kind.PHOTO else transformers.AutoFeatureExtractor
        processor = loader.from_pretrained(name, trust_remote_code=False)

    def prepare(path: Path) -> Mapping[str, torch.Tensor]:
        if kind is Kind.PHOTO:
            return processor(images=_image(path, channels), return_tensors="pt")
        # This imports av, which only recordings need.
        from ptekit.frontend.sources.inputs.audio import read_mono

        rate = processor.sampling_rate
        return processor(read_mono(path, rate), sampling_rate=rate, return_tensors="pt")

    return Preprocessor(f"transformers' {type(processor).__name__}", prepare)


def _image(path: Path, channels: int) -> Any:
    return as_image(read_photo(path, channels).pixels)
