"""Chooses the calls on which a causal decoder is compared with its model, and makes the comparison."""

from collections.abc import Iterator
from functools import partial
from math import isqrt
from typing import Any

import torch

from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.tasks.base.prepared import Forward, Reference, TestCall
from ptekit.frontend.tasks.decoders.cache_checks import (
    LATE_CHECK_LENGTHS,
    LibraryCache,
    answered_in_advance,
    check_cached,
    check_late_positions,
)
from ptekit.frontend.tasks.decoders.check_progress import reporting_progress
from ptekit.frontend.tasks.decoders.generator import Generator
from ptekit.frontend.tasks.decoders.references import Incremental, Uncached, logits_with_library_cache
from ptekit.frontend.tasks.decoders.static_cache import UNUSABLE_CACHE, StaticGenerator

USUAL_CHUNK = 128
# The limit on one chunk's attention scores, which a backend allocates at their upper bounds.
_MOST_SCORES = 2**24
# `verify` fills a context, or passes a sliding window, of up to this many tokens.
_LONGEST_VERIFIED = 1100
# The budget for running the model with no cache, in weights times tokens and in one layer's scores.
_MOST_UNCACHED_MULTIPLICATIONS = 2**33
_MOST_UNCACHED_SCORES = 2**24


class DecoderChecks:
    """Makes the calls on which a cached decoder is compared with its model, within a budget.

    One call takes `wanted_chunk` tokens if the budget allows it, and never fewer than `least_chunk`.
    """

    def __init__(
        self,
        model: Any,
        decoder: Generator | StaticGenerator,
        context: int,
        wanted_chunk: int = USUAL_CHUNK,
        least_chunk: int = 1,
    ) -> None:
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
        longest_chunk = max(_MOST_SCORES // (heads * context) // 4 * 4, 4)
        wanted_chunk = decoder.recurrent.best_chunk(wanted_chunk)
        self.chunk = min(max(min(wanted_chunk, longest_chunk), least_chunk), context)
        decoder.recurrent.take_up_to(self.chunk)
        self._decoder = decoder
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.uncached = Uncached(model)
        self.reference = Incremental(model, decoder.can_rewind) if decoder.rescaled_beyond else self.uncached
        self._context = context
        # The longest text that the model is run on with no cache.
        self._affordable = min(
            context,
            _MOST_UNCACHED_MULTIPLICATIONS // model.num_parameters(),
            isqrt(_MOST_UNCACHED_SCORES // heads),
        )

    def short_calls(self) -> list[TestCall]:
        length = min(6, self.chunk - 1)
        return [
            self._call("prefilling", position=0, count=length),
            self._call("decoding", position=length, count=1),
            self._going_back(position=2, count=2),
        ]

    def whole_chunk(self) -> TestCall:
        return self._call("prefilling", position=0, count=self.chunk)

    def long_calls(self) -> Iterator[TestCall]:
        """Fills a short context, or else goes past the window, the first chunk and the affordable length."""
        if self._context <= 2 * USUAL_CHUNK:
            wanted = self._context
        else:
            wanted = max(min(self._decoder.window, _LONGEST_VERIFIED) + self.chunk, self._affordable)
        end = min(wanted, self._context - 1)
        for position in range(0, end, self.chunk):
            yield self._call("prefilling", position, count=min(self.chunk, end - position))
        yield self._call("decoding", end, count=1)
        back = self._going_back(end // 2, count=1)
        yield back
        yield self._call("decoding", int(back.inputs[1]) + 1, count=1)

    def compare(self, forward: Forward) -> None:
        """Refuses a decoder that differs from the model, on a short text or anywhere in its context."""
        length = max(self._affordable, self.chunk)
        prompt = self._prompt(length)
        text, _ = prompt.inputs
        with reporting_progress(forward, self._planned_lengths(length)) as reporting:
            # Most other calls repeat the start of this prompt, so a cache of rows then knows theirs. It is
            # judged after the short calls, whose failures say more about the cause.
            answers = answered_in_advance(partial(self._in_chunks, reporting), [prompt])
            # Its rows in the KV cache would hide a short call's failure to write them.
            self._decoder.clear()
            check_cached(reporting, Reference(self.reference, self._short_calls_on(text)))
            check_cached(answers.module, self._reference_for(prompt))
            self._check_late_positions(reporting, text)

    def _short_calls_on(self, text: torch.Tensor) -> list[TestCall]:
        """Returns the short calls, with the tokens of a text in all but the one that goes back."""
        *onwards, going_back = self.short_calls()
        calls = []
        for purpose, (tokens, position) in onwards:
            calls.append(TestCall(purpose, (text.narrow(1, int(position), tokens.shape[1]), position)))
        return [*calls, going_back]

    def _planned_lengths(self, prompt: int) -> list[int]:
        """Returns the number of tokens in each call that `compare` gives the decoder."""
        lengths = [min(self.chunk, prompt - start) for start in range(0, prompt, self.chunk)]
        lengths += [call.inputs[0].shape[1] for call in self.short_calls()]
        if self._affordable < self._context and self._decoder.causal_caches():
            lengths += LATE_CHECK_LENGTHS
        return lengths

    def _check_late_positions(self, forward: Forward, text: torch.Tensor) -> None:
        caches = self._decoder.causal_caches()
        # A model with no attention has no positions.
        if self._affordable == self._context or not caches:
            return
        model = self.uncached.model
        config = None if self._decoder.can_rewind else model.config
        library_cache = LibraryCache(partial(logits_with_library_cache, model), config=config)
        token_at = partial(random_call, self.vocabulary, count=1)
        try:
            check_late_positions(forward, caches, library_cache, token_at, self._context, text)
        except UNUSABLE_CACHE:
            # The model needs a kind of cache whose rows cannot be repeated, so there is no cheap way.
            self._check_whole_context(forward)
        except Refusal:
            # A repeated row has the wrong block's mark, and transformers' recurrences differ with its cache.
            if self._decoder.can_rewind and not any(layer.is_blocked for layer in self._decoder.layers):
                raise
            self._check_whole_context(forward)

    def _check_whole_context(self, forward: Forward) -> None:
        check_cached(partial(self._in_chunks, forward), self._reference_for(self._prompt(self._context)))

    def _prompt(self, length: int) -> TestCall:
        purpose = f"given {length} tokens: something in it changes with the position or the length"
        return self._call(purpose, position=0, count=length)

    def _reference_for(self, prompt: TestCall) -> Reference:
        """Returns the model itself, which takes a prompt at once unless its answer depends on the chunks."""
        if self._decoder.rescaled_beyond:
            return answered_in_advance(partial(self._in_chunks, self.reference), [prompt])
        return Reference(self.uncached, [prompt])

    def _in_chunks(self, decoder: Forward, tokens: torch.Tensor, _position: torch.Tensor) -> torch.Tensor:
        for start in range(0, tokens.shape[1], self.chunk):
            logits = decoder(tokens[:, start : start + self.chunk], torch.tensor([start]))
        return logits

    def _going_back(self, position: int, count: int) -> TestCall:
        if self._decoder.can_rewind:
            return self._call("rewinding", position, count)
        return self._call("starting a new text", position=0, count=count)

    def _call(self, purpose: str, position: int, count: int) -> TestCall:
        return TestCall(purpose, random_call(self.vocabulary, position, count))


def random_call(vocabulary: int, position: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the inputs of a call with `count` seeded tokens."""
    random = torch.Generator().manual_seed(1000 * position + count)
    return torch.randint(vocabulary, (1, count), generator=random), torch.tensor([position])
