"""A causal language model as a module that keeps its own KV cache and recurrent state."""

from functools import partial
from typing import Any, NamedTuple

import torch

from ptekit.frontend.tasks.decoders.cache_checks import clear_caches
from ptekit.frontend.tasks.decoders.cached import CachedDecoder, Position
from ptekit.frontend.tasks.decoders.position_ranges import PositionRanges
from ptekit.frontend.tasks.decoders.recurrent.layers import RecurrentLayers
from ptekit.frontend.tasks.decoders.recurrent.positions import counts_positions
from ptekit.frontend.tasks.decoders.references import last_logits
from ptekit.frontend.tasks.decoders.static_cache import UNUSABLE_CACHE, cache_keyword
from ptekit.frontend.tasks.decoders.token_counter import TokenCounter


class CallsMade(NamedTuple):
    """How far a call of the model has come, which says whose state its next layer gets."""

    attention: int
    recurrent: int


class Generator(CachedDecoder):
    """Returns the logits after the last of the tokens, and keeps their keys, values and recurrent state."""

    def __init__(self, model: Any, context: int) -> None:
        counts_its_own = any(map(counts_positions, model.modules()))
        positions: dict[str, Any] = {"position_ids": None} if counts_its_own else {}
        run = partial(_logits_from, model, position=0, **positions)
        recurrent = RecurrentLayers(model, run)
        with recurrent.muted():
            super().__init__(model, run, context, may_lack_attention=recurrent.count > 0)
        self.recurrent = recurrent
        self.counter: TokenCounter | None = None
        self._position_inputs = positions
        # A model that asks more of its cache than a length must do with `position_ids` alone.
        self._is_told_position = True
        try:
            with self.using_compact_caches():
                self.run_briefly()
        except UNUSABLE_CACHE:
            self._is_told_position = False

    @property
    def can_rewind(self) -> bool:
        """Whether a call may start before the end of the last one, other than at position 0."""
        return self.recurrent.count == 0 and not self.rings

    @property
    def window(self) -> int:
        """The longest sliding window of any layer, or 0."""
        return max((layer.window for layer in self.layers), default=0)

    @property
    def calls_made(self) -> CallsMade:
        return CallsMade(self.attention_calls, self.recurrent.calls_made)

    @calls_made.setter
    def calls_made(self, calls: CallsMade) -> None:
        self.attention_calls = calls.attention
        self.recurrent.calls_made = calls.recurrent

    @torch.no_grad()
    def run_briefly(self) -> None:
        """Runs the model on two tokens at the start of a text."""
        self.logits(torch.ones(1, 2, dtype=torch.int64), torch.tensor([0]))

    def clear(self) -> None:
        """Zeroes the state that a check has written to, so that the file stores no initial value for it."""
        clear_caches(self)
        self.recurrent.clear()

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        if self.counter:
            self.counter(position, tokens.shape[1])
        return self.logits(tokens, position)

    def logits(self, tokens: torch.Tensor, position: torch.Tensor, **inputs: Any) -> torch.Tensor:
        """Runs the model on tokens or on their embeddings, with any further `inputs`."""
        inputs = self._position_inputs | inputs
        if self._is_told_position:
            inputs[cache_keyword(self.model)] = Position(position)
        with self.recurrent.at(position, tokens.shape[1]), PositionRanges():
            return self.cached(lambda: _logits_from(self.model, tokens, position, **inputs), position)


def _logits_from(model: Any, tokens: torch.Tensor, position: Any, **inputs: Any) -> torch.Tensor:
    if "position_ids" not in inputs:
        inputs["position_ids"] = (torch.arange(tokens.shape[1]) + position)[None]
    return last_logits(model, tokens, **inputs)
