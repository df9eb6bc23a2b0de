"""A KV cache for the older decoders, such as GPT-J and BLOOM, whose attention no hook reaches."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.decoders.attention import Layer, use_attention
from ptekit.frontend.tasks.decoders.cache_checks import clear_caches


def cache_keyword(model: Any) -> str:
    """Returns the name of the parameter by which a model takes its KV cache."""
    parameters = inspect.signature(model.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


class StaticGenerator(torch.nn.Module):
    """A decoder in which the model computes its own attention, over all of transformers' static cache."""

    can_rewind = True
    # The attention layers that hooks reach, and their longest sliding window.
    layers: Sequence[Layer] = ()
    window = 0

    @torch.no_grad()
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        self.context = context
        use_attention(model, "eager")
        require(
            cache_keyword(model) in inspect.signature(model.forward).parameters, "it takes no cache of keys"
        )
        cache = library_of("hf").DynamicCache(config=model.config)
        model(input_ids=torch.ones(1, 2, dtype=torch.int64), use_cache=True, **{cache_keyword(model): cache})
        self.count = len(cache.layers)
        for number, layer in enumerate(cache.layers):
            require(
                getattr(layer, "keys", None) is not None,
                "it carries state from token to token outside attention",
            )
            for name, rows in (("keys", layer.keys), ("values", layer.values)):
                self.register_buffer(
                    f"{name}_{number}", torch.zeros(1, rows.shape[1], context, rows.shape[3])
                )

    def clear(self) -> None:
        clear_caches(self)

    def causal_caches(self) -> list[torch.Tensor]:
        """Returns views of the caches, positions first."""
        return [cache[0].transpose(0, 1) for cache in self.buffers(recurse=False)]

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        cache_utils = library_of("hf").cache_utils
        layers = [cache_utils.StaticLayer(self.context) for _ in range(self.count)]
        for number, layer in enumerate(layers):
            layer.keys = getattr(self, f"keys_{number}")
            layer.values = getattr(self, f"values_{number}")
            layer.cumulative_length = position[0].clone()
            layer.device = tokens.device
            layer.is_initialized = True
        inputs = {
            cache_keyword(self.model): cache_utils.Cache(layers),
            "attention_mask": torch.ones(1, self.context, device=tokens.device),
        }
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            inputs["position_ids"] = (torch.arange(tokens.shape[1], device=tokens.device) + position)[None]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        return self.model(input_ids=tokens, use_cache=True, **inputs).logits[:, -1].float()
