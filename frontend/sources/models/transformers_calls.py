"""How a transformers model is called when there is no task: its inputs, their order, and examples."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# By default, a text model is traced with `_TOKENS` tokens, and the decoder of an encoder-decoder with
# `_DECODER_TOKENS`.
_TOKENS = 32
_DECODER_TOKENS = 8
# These sizes are used where a config gives none.
_IMAGE_SIDE = 224
_SPECTROGRAM_FRAMES = 100
# This is one second of audio at 16 kHz.
_AUDIO_SAMPLES = 16_000


def main_input(model: Any) -> torch.Tensor:
    """Makes an example of a transformers model's first input."""
    config = getattr(model.config, "encoder", model.config)

    def setting(*names: str) -> Any:
        """Returns the first of these settings that the config has, or None."""
        for name in names:
            if value := getattr(config, name, None):
                return value
        return None

    if model.main_input_name == "pixel_values":
        size = setting("image_size") or _IMAGE_SIDE
        sides = (size, size) if isinstance(size, int) else size
        frames = [config.num_frames] if setting("num_frames") else []
        channels = setting("num_channels") or 3
        return torch.randn(1, *frames, channels, *sides)
    if model.main_input_name not in ("input_features", "input_values"):
        return token_ids(config, torch.empty(1, _TOKENS, dtype=torch.int64))
    mel_bins = setting("num_mel_bins")
    positions = setting("max_source_positions")
    if mel_bins and positions:
        # The encoder's convolutions halve the number of frames.
        return torch.randn(1, mel_bins, 2 * positions)
    if features := setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"):
        return torch.randn(1, setting("max_length") or _SPECTROGRAM_FRAMES, features)
    return torch.randn(1, _AUDIO_SAMPLES)


@torch.no_grad()
def image_example(model: Any, default: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """Makes an example of the size that the model's processor gives.

    Returns `default` if the model takes only the size in its config.
    """
    example = torch.randn(*default.shape[:-2], *size)
    has_configured_size = hasattr(getattr(model.config, "encoder", model.config), "image_size")
    if has_configured_size and example.shape != default.shape:
        try:
            model(**example_inputs(model, example))
        except (RuntimeError, ValueError):
            return default
    return example


def token_ids(config: Any, like: torch.Tensor) -> torch.Tensor:
    """Makes varied tokens in the shape of `like`, since equal ones would hide a fault in attention."""
    count = getattr(config, "vocab_size", 2)
    return torch.randint(count, like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def example_inputs(model: Any, first: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the inputs that the model requires, by name. `first` is its main input."""
    inputs = {model.main_input_name: first.to(model.dtype) if first.is_floating_point() else first}
    if _needs_decoder_tokens(model, first):
        decoder = getattr(model.config, "decoder", model.config)
        inputs["decoder_input_ids"] = token_ids(decoder, torch.empty(1, _DECODER_TOKENS, dtype=torch.int64))
    return inputs


@torch.no_grad()
def _needs_decoder_tokens(model: Any, first: torch.Tensor) -> bool:
    """Says whether the model must be given `decoder_input_ids`.

    Some encoder-decoders, such as BART, make their own from the encoder's tokens.
    """
    if "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return False
    if first.is_floating_point():
        return True
    try:
        model(first)
    except (TypeError, ValueError):
        return True
    return False


class ByPosition(torch.nn.Module):
    """Takes a transformers model's inputs in a stated order, and returns all that the model returns.

    The model's own order will not do, since a language model's second parameter is its KV cache.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)

    def call(self, inputs: Sequence[torch.Tensor], named: Mapping[str, torch.Tensor]) -> Any:
        outputs = self.model(**dict(zip(self.names, inputs, strict=False)), **named)
        # A classifier's logits, or any other lone result, is returned as a bare tensor.
        leaves = tree_leaves(outputs)
        return leaves[0] if len(leaves) == 1 else outputs


def by_position(model: Any, required: Sequence[str]) -> ByPosition:
    """Wraps a model to take the `required` inputs, and then optionally its mask and token types."""
    for part in model.modules():
        config: Any = getattr(part, "config", None)
        if hasattr(config, "use_cache"):
            # The KV cache is left out of the outputs. Only a task keeps one.
            config.use_cache = False
        if hasattr(config, "return_dict"):
            config.return_dict = True

    if "decoder_input_ids" in required:
        optional = ["attention_mask"]
    elif "pixel_mask" in inspect.signature(model.forward).parameters:
        optional = ["pixel_mask"]
    else:
        optional = ["attention_mask", "token_type_ids"]
    names = [*required, *optional]

    class Named(ByPosition):
        def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
            return self.call(inputs, named)

        # Tracing takes the names of the file's inputs from this signature.
        forward.__signature__ = _signature(names)  # type: ignore[attr-defined]

    return Named(model, names)


def _signature(names: Sequence[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    inputs = [inspect.Parameter(name, kind, default=None) for name in names]
    return inspect.Signature([inspect.Parameter("self", kind), *inputs])
