"""A KV cache for decoders whose attention only their own code can compute, such as BLOOM and MPT."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ptekit.exir_ext.errors import first_line
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.execution import tolerances
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.decoders.attention import UNKNOWN_STATE, Layer, OwnAttention, use_attention
from ptekit.frontend.tasks.decoders.cache_checks import clear_caches
from ptekit.frontend.tasks.decoders.experts import use_expert_operator
from ptekit.frontend.tasks.decoders.position_ranges import PositionRanges
from ptekit.frontend.tasks.decoders.recurrent.layers import RecurrentLayers
from ptekit.frontend.tasks.decoders.stored_masks import StoredMasks
from ptekit.frontend.tasks.decoders.token_counter import TokenCounter

# What a transformers model raises when it is given a cache that it cannot use.
UNUSABLE_CACHE = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def cache_keyword(model: Any) -> str:
    """Returns the name of the parameter by which a model takes its KV cache."""
    parameters = inspect.signature(model.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


class StaticGenerator(torch.nn.Module):
    """A decoder in which the model computes its own attention, over all of transformers' static cache."""

    # The attention layers that hooks reach, and their longest sliding window.
    layers: Sequence[Layer] = ()
    window = 0
    # The model computes its own rotary angles, and is refused if they change with the length.
    rescaled_beyond: int | None = None

    @torch.no_grad()
    def __init__(self, model: Any, context: int, cause: OwnAttention) -> None:
        """`cause` is why the model cannot have the usual cache."""
        super().__init__()
        self.model = model
        self.context = context
        self.counter: TokenCounter | None = None
        use_attention(model, "eager")
        use_expert_operator(model)
        require(
            cache_keyword(model) in inspect.signature(model.forward).parameters,
            "it takes no cache of keys and values, and has no known kind of recurrence",
        )
        self.recurrent = RecurrentLayers(model, lambda tokens: model(input_ids=tokens, use_cache=False))
        tokens = torch.arange(1, 5)[None, :context]
        unsuited = f"{cause}, and its code does not work with a KV cache of fixed length"
        try:
            expected = self._add_caches(tokens)
            self._masks = StoredMasks(model)
            # Some models branch on their cache's length and yet do not need it, so the first try hides it.
            self._is_told_position = False
            if not self._gives(expected, tokens):
                self._is_told_position = True
                require(self._gives(expected, tokens), unsuited)
        except UNUSABLE_CACHE as error:
            raise Refusal(f"{unsuited}: {first_line(error)}") from error

    @property
    def can_rewind(self) -> bool:
        return self.recurrent.count == 0

    def clear(self) -> None:
        clear_caches(self)
        self.recurrent.clear()

    def causal_caches(self) -> list[torch.Tensor]:
        """Returns views of the caches, each as (1, positions, heads, head size)."""
        return [cache.transpose(1, 2) for cache in self.buffers(recurse=False)]

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        if self.counter:
            self.counter(position, tokens.shape[1])
        cache_utils = library_of("hf").cache_utils
        layers = [cache_utils.StaticLayer(self.context) for _ in range(self.count)]
        for number, layer in enumerate(layers):
            layer.keys = getattr(self, f"keys_{number}")
            layer.values = getattr(self, f"values_{number}")
            layer.cumulative_length = position[0].clone()
            layer.device = tokens.device
            layer.is_initialized = True
        inputs = {
            cache_keyword(self.model): _cache_of(layers, position[0], self._is_told_position),
            "attention_mask": torch.ones(1, self.context, device=tokens.device),
        }
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            inputs["position_ids"] = (torch.arange(tokens.shape[1], device=tokens.device) + position)[None]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        with self.recurrent.at(position, tokens.shape[1]), self._masks.at(position), PositionRanges():
            return self.model(input_ids=tokens, use_cache=True, **inputs).logits[:, -1].float()

    def _gives(self, expected: torch.Tensor, tokens: torch.Tensor) -> bool:
        """Says whether two calls that share these tokens end in the expected logits."""
        half = tokens.shape[1] // 2
        self(tokens[:, :half], torch.tensor([0]))
        actual = self(tokens[:, half:], torch.tensor([half]))
        return bool((actual - expected).abs().max() <= tolerances.FLOAT32 * expected.abs().max())

    def _add_caches(self, tokens: torch.Tensor) -> torch.Tensor:
        """Makes a buffer for each tensor that the model caches for these tokens, and returns its logits."""
        cache = library_of("hf").DynamicCache(config=self.model.config)
        output = self.model(input_ids=tokens, use_cache=True, **{cache_keyword(self.model): cache})
        self.count = len(cache.layers)
        for number, layer in enumerate(cache.layers):
            require(getattr(layer, "keys", None) is not None, UNKNOWN_STATE)
            for name, rows in (("keys", layer.keys), ("values", layer.values)):
                shape = (1, rows.shape[1], self.context, rows.shape[3])
                self.register_buffer(f"{name}_{number}", torch.zeros(shape))
        return output.logits[:, -1]


def _cache_of(layers: Sequence[Any], position: torch.Tensor, tells_length: bool) -> Any:
    """Returns a cache that leaves the state of convolutions to `RecurrentLayers`."""

    class Cache(library_of("hf").Cache):  # type: ignore[misc]
        def get_conv_state(self, *_: object, **__: object) -> None:
            return None

        def update_conv_state(self, inputs: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return inputs

        def get_query_offset(self, *_: object, **__: object) -> torch.Tensor:
            return position

        def get_seq_length(self, *_: object, **__: object) -> torch.Tensor | int:
            return position if tells_length else 0

    return Cache(layers)
