"""The model itself, made to take the calls of a cached decoder, so that the two can be compared."""

import inspect
from typing import Any

import torch

from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.static_cache import cache_keyword


class Uncached(torch.nn.Module):
    """Takes a Generator's calls, and runs the model itself on all the tokens so far."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.tokens: list[int] = []
        # The other implementations leave out soft-capping.
        use_attention(model, "eager")

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        self.tokens = self.tokens[: int(position)] + tokens[0].tolist()
        return last_logits(self.model, torch.tensor([self.tokens]))


class Incremental(torch.nn.Module):
    """Takes a Generator's calls, and gives each to the model itself, with transformers' own cache.

    It is the reference if rotary angles change with the length, since cached keys keep their old angles.
    """

    def __init__(self, model: Any, can_rewind: bool) -> None:
        super().__init__()
        self.model = model
        # Only a cache with no config keeps every row, and only one with a config has recurrent state.
        self._config = None if can_rewind else model.config
        self._cache: Any = None

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        start = int(position)
        if start == 0 or start < self._cache.get_seq_length():
            # The model keeps the angles of its longest text so far, until it is given a short one.
            last_logits(self.model, tokens[:, :1])
        if start == 0:
            self._cache = library_of("hf").DynamicCache(config=self._config)
        elif surplus := self._cache.get_seq_length() - start:
            self._cache.crop(-surplus)
        return logits_with_library_cache(self.model, self._cache, tokens, position)


def last_logits(model: Any, tokens: torch.Tensor, use_cache: bool = False, **inputs: Any) -> torch.Tensor:
    """Returns a model's logits after the last of some tokens, which may be given as their embeddings."""
    inputs["inputs_embeds" if tokens.is_floating_point() else "input_ids"] = tokens
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return model(use_cache=use_cache, **inputs).logits[:, -1].float()


def logits_with_library_cache(
    model: Any, cache: Any, tokens: torch.Tensor, _position: torch.Tensor
) -> torch.Tensor:
    return last_logits(model, tokens, use_cache=True, **{cache_keyword(model): cache})
