"""A causal language model as one method with a KV cache, which takes a chunk of tokens and its position."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isqrt
from typing import Any

import torch

from ptekit.exir_ext.checks.positions import TokenCount
from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import shallow_copy
from ptekit.frontend.tasks.base.prepared import Forward, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.decoders.attention import OwnAttention, use_attention
from ptekit.frontend.tasks.decoders.cache_checks import (
    LATE_CHECK_LENGTHS,
    LibraryCache,
    answered_in_advance,
    check_cached,
    check_late_positions,
    clear_caches,
)
from ptekit.frontend.tasks.decoders.cached import CachedDecoder, Position
from ptekit.frontend.tasks.decoders.check_progress import reporting_progress
from ptekit.frontend.tasks.decoders.position_ranges import PositionRanges
from ptekit.frontend.tasks.decoders.recurrent.layers import RecurrentLayers
from ptekit.frontend.tasks.decoders.recurrent.positions import counts_positions
from ptekit.frontend.tasks.decoders.static_cache import UNUSABLE_CACHE, StaticGenerator, cache_keyword
from ptekit.frontend.tasks.decoders.token_counter import TokenCounter

USUAL_CHUNK = 128
# The limit on one chunk's attention scores, which a backend allocates at their upper bounds.
_MOST_SCORES = 2**24
# `verify` fills a context, or passes a sliding window, of up to this many tokens.
_LONGEST_VERIFIED = 1100
# The budget for running the model with no cache, in weights times tokens and in one layer's scores.
_MOST_UNCACHED_MULTIPLICATIONS = 2**33
_MOST_UNCACHED_SCORES = 2**24
_PLAIN_STYLE = DecoderStyle()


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
            with torch.no_grad():
                self.logits(torch.ones(1, 2, dtype=torch.int64), torch.tensor([0]))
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
        return _logits_with_library_cache(self.model, self._cache, tokens, position)


@dataclass(frozen=True)
class CausalDecoder:
    method: TaskMethod
    # The most tokens in one call.
    chunk: int
    vocabulary: int
    warnings: Sequence[str]
    has_rings: bool


def causal_decoder(
    model: Any, context: int, dtype: torch.dtype, style: DecoderStyle = _PLAIN_STYLE
) -> CausalDecoder:
    """Gives a float32 model a KV cache of `context` rows, and converts it to `dtype`."""
    generator: Generator | StaticGenerator
    warnings = []
    try:
        generator = Generator(shallow_copy(model), context)
    except OwnAttention as cause:
        generator = StaticGenerator(shallow_copy(model), context, cause)
        warnings.append(f"each token reads the whole context, and copies the cache on the GPU: {cause}")
    if beyond := generator.rescaled_beyond:
        warnings.append(
            f"its rotary angles change beyond {beyond} tokens, and cached keys keep theirs. So a longer text "
            "gets transformers' answer for the same calls with its cache, not for the whole text at once"
        )
    checks = DecoderChecks(model, generator, context)
    rings = generator.ring_lengths(checks.chunk) if isinstance(generator, Generator) else {}
    has_rings = style.keeps_rings and bool(rings)
    # In 16 bits, rounding would hide a fault of the cache, and a ring cannot be filled for a late position.
    # So the cache is checked before those changes, and the trace is compared with the changed module alone.
    is_changed = dtype != torch.float32 or has_rings

    def check_against_the_model(forward: Forward) -> None:
        with reporting_progress(forward, checks.planned_lengths()) as reporting:
            check_cached(reporting, Reference(checks.reference, checks.short_calls()))
            checks.check_whole_context(reporting)

    def check_trace(forward: Forward) -> None:
        if is_changed:
            check_cached(forward, answered_in_advance(generator, [*short_calls, checks.whole_chunk()]))
        else:
            check_against_the_model(forward)
        generator.clear()
        if generator.counter:
            generator.counter.filled.zero_()

    if is_changed:
        check_against_the_model(generator)
    if has_rings and isinstance(generator, Generator):
        generator.keep_rings(rings)
    if dtype != torch.float32:
        downcast([generator, checks.uncached], dtype)
    if style.has_decode_method:
        generator.counter = TokenCounter(can_rewind=generator.can_rewind)
    short_calls = checks.short_calls()
    method = TaskMethod(
        module=generator,
        example=short_calls[0].inputs,
        reference=Reference(checks.reference, [*short_calls, *checks.long_calls()]),
        max_lengths={0: checks.chunk},
        check_decoder=check_trace,
        has_opaque_cache=isinstance(generator, StaticGenerator),
        can_rewind=generator.can_rewind,
        counter=TokenCount("counter.filled", context) if generator.counter else None,
    )
    return CausalDecoder(method, checks.chunk, checks.vocabulary, warnings, has_rings)


def runner_metadata(record: TaskRecord) -> dict[str, Any]:
    """Returns the constant methods that ExecuTorch's runners of language models call."""
    metadata: dict[str, Any] = {
        "get_max_seq_len": record.chunk,
        "get_max_context_len": record.context,
        "get_vocab_size": record.vocabulary,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
    }
    if record.stops:
        metadata["get_eos_ids"] = record.stops
    return metadata


def random_call(vocabulary: int, position: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the inputs of a call with `count` seeded tokens."""
    random = torch.Generator().manual_seed(1000 * position + count)
    return torch.randint(vocabulary, (1, count), generator=random), torch.tensor([position])


def downcast(models: Sequence[torch.nn.Module], dtype: torch.dtype) -> None:
    """Gives the models new weights, tied as before. `Module.to` would change those shared with the caller."""
    converted: dict[torch.Tensor, torch.Tensor] = {}
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        if isinstance(module, RecurrentLayers):
            continue
        weights = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for name, old in weights:
            # transformers keeps rotary frequencies in float32 too.
            if old.dtype != torch.float32 or "inv_freq" in name:
                continue
            if old not in converted:
                new = old.detach().to(dtype)
                converted[old] = torch.nn.Parameter(new) if isinstance(old, torch.nn.Parameter) else new
            setattr(module, name, converted[old])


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

    def planned_lengths(self) -> list[int]:
        """Returns the number of tokens in each of the short calls, and in those of `check_whole_context`."""
        lengths = [call.inputs[0].shape[1] for call in self.short_calls()]
        prompt = max(self._affordable, self.chunk)
        lengths += [min(self.chunk, prompt - start) for start in range(0, prompt, self.chunk)]
        if self._affordable < self._context and self._decoder.causal_caches():
            lengths += LATE_CHECK_LENGTHS
        return lengths

    def check_whole_context(self, forward: Forward) -> None:
        """Refuses a decoder in which something changes with the position or the length of the text."""
        self._check_long_prompt(forward, max(self._affordable, self.chunk))
        caches = self._decoder.causal_caches()
        # A model with no attention has no positions.
        if self._affordable == self._context or not caches:
            return
        model = self.uncached.model
        config = None if self._decoder.can_rewind else model.config
        library_cache = LibraryCache(partial(_logits_with_library_cache, model), config=config)
        token_at = partial(random_call, self.vocabulary, count=1)
        prompt_of = partial(random_call, self.vocabulary, 0)
        try:
            check_late_positions(forward, caches, library_cache, token_at, self._context, prompt_of)
        except UNUSABLE_CACHE:
            # The model needs a kind of cache whose rows cannot be repeated, so there is no cheap way.
            self._check_long_prompt(forward, self._context)
        except Refusal:
            # A repeated row has the wrong block's mark, and transformers' recurrences differ with its cache.
            if self._decoder.can_rewind and not any(layer.is_blocked for layer in self._decoder.layers):
                raise
            self._check_long_prompt(forward, self._context)

    def _check_long_prompt(self, forward: Forward, length: int) -> None:
        """Gives the decoder a prompt in whole chunks, and runs the model itself on it only once."""

        def in_chunks(decoder: Forward, tokens: torch.Tensor, _position: torch.Tensor) -> torch.Tensor:
            for start in range(0, length, self.chunk):
                logits = decoder(tokens[:, start : start + self.chunk], torch.tensor([start]))
            return logits

        purpose = f"given {length} tokens: something in it changes with the position or the length"
        call = self._call(purpose, position=0, count=length)
        reference = Reference(self.uncached, [call])
        if self._decoder.rescaled_beyond:
            reference = answered_in_advance(partial(in_chunks, self.reference), [call])
        check_cached(partial(in_chunks, forward), reference)

    def _going_back(self, position: int, count: int) -> TestCall:
        if self._decoder.can_rewind:
            return self._call("rewinding", position, count)
        return self._call("starting a new text", position=0, count=count)

    def _call(self, purpose: str, position: int, count: int) -> TestCall:
        return TestCall(purpose, random_call(self.vocabulary, position, count))


def last_logits(model: Any, tokens: torch.Tensor, use_cache: bool = False, **inputs: Any) -> torch.Tensor:
    """Returns a model's logits after the last of some tokens, which may be given as their embeddings."""
    inputs["inputs_embeds" if tokens.is_floating_point() else "input_ids"] = tokens
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return model(use_cache=use_cache, **inputs).logits[:, -1].float()


def _logits_from(model: Any, tokens: torch.Tensor, position: Any, **inputs: Any) -> torch.Tensor:
    if "position_ids" not in inputs:
        inputs["position_ids"] = (torch.arange(tokens.shape[1]) + position)[None]
    return last_logits(model, tokens, **inputs)


def _logits_with_library_cache(
    model: Any, cache: Any, tokens: torch.Tensor, _position: torch.Tensor
) -> torch.Tensor:
    return last_logits(model, tokens, use_cache=True, **{cache_keyword(model): cache})
