"""`text-generation`: one method for a prompt's chunks and for tokens, as ExecuTorch's LLM runner wants."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from math import isqrt
from typing import Any

import torch

from ptekit.exir_ext.checks.positions import declare_decoder
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.verdict import require
from ptekit.frontend.hubs import library_of
from ptekit.frontend.tasks.attention import OwnAttention, use_attention
from ptekit.frontend.tasks.cache_checks import (
    Method,
    OwnCache,
    check_cached,
    check_late_positions,
    traced_decoder,
)
from ptekit.frontend.tasks.cached import CachedDecoder, Position
from ptekit.frontend.tasks.prepared import Call, Prepared, Script
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import (
    context_for,
    generation_settings,
    narrow,
    position_limit,
    shallow_copy,
    stop_tokens,
)
from ptekit.frontend.tasks.static_cache import StaticGenerator, cache_keyword
from ptekit.frontend.tasks.tokenizer import first_tokens

_USUAL_CONTEXT, _USUAL_CHUNK = 2048, 128
# Of one chunk's attention scores, which a backend allocates at their bounds.
_MOST_SCORES = 2**24
_CALIBRATION_LENGTH, _MOST_CALIBRATION_TOKENS = 512, 8192
# `verify` fills a context, or passes a window, of up to this many tokens.
_LONGEST_TRIED = 1100
# The budget for running the model with no cache, in weights times tokens and in one layer's scores.
_MOST_MULTIPLICATIONS_TRIED = 2**33
_MOST_SCORES_TRIED = 2**24


def _last_logits(model: Any, tokens: torch.Tensor, use_cache: bool = False, **inputs: Any) -> torch.Tensor:
    keep = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model(input_ids=tokens, use_cache=use_cache, **keep, **inputs).logits[:, -1].float()


def _from_position(model: Any, tokens: torch.Tensor, position: Any, **inputs: Any) -> torch.Tensor:
    position_ids = (torch.arange(tokens.shape[1]) + position)[None]
    return _last_logits(model, tokens, position_ids=position_ids, **inputs)


def _with_own_cache(model: Any, cache: Any, tokens: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return _last_logits(model, tokens, use_cache=True, **{cache_keyword(model): cache})


class Generator(CachedDecoder):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__(model, lambda tokens: _from_position(model, tokens, 0), context)
        # A model that asks more of its cache than a length must do with `position_ids` alone.
        self._is_told_position = True
        try:
            with torch.no_grad():
                self(torch.ones(1, 2, dtype=torch.int64), torch.tensor([0]))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            self._is_told_position = False

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        inputs = {cache_keyword(self.model): Position(position)} if self._is_told_position else {}
        return self.cached(lambda: _from_position(self.model, tokens, position, **inputs), position)


class Uncached(torch.nn.Module):
    """Takes a Generator's calls, and runs the model itself on all the tokens so far."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.tokens = model, list[int]()
        # The other implementations leave out soft-capping.
        use_attention(model, "eager")

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        self.tokens = self.tokens[: int(position)] + tokens[0].tolist()
        return _last_logits(self.model, torch.tensor([self.tokens]))


def prepare(request: TaskRequest) -> Prepared:
    source, transformers = request.source, library_of("hf")
    require(not source.config.is_encoder_decoder, "it is an encoder with a decoder")
    require(type(source.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "it is no language model")
    # BERT and its kin can be either.
    is_encoder = type(source.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    require(not is_encoder or getattr(source.config, "is_decoder", False), "it is an encoder")
    context = context_for(source, request.context, _USUAL_CONTEXT, position_limit(source.config))
    tokenizer = source.tokenizer if request.wants_tokenizer else None
    model = source.model(transformers.AutoModelForCausalLM)
    require(model.get_output_embeddings() is not None, "it has no head that gives logits")
    warnings, window = [], 0
    try:
        generator: Any = Generator(shallow_copy(model), context)
        window = max(layer.window for layer in generator.layers)
    except OwnAttention as cause:
        generator = StaticGenerator(shallow_copy(model), context)
        warnings.append(f"each token reads the whole context, and copies the cache on the GPU: {cause}")
    heads = getattr(source.config.get_text_config(), "num_attention_heads", 1)
    chunk = min(_USUAL_CHUNK, context, max(_MOST_SCORES // (heads * context) // 4 * 4, 4))
    reference, vocabulary = Uncached(model), model.get_input_embeddings().num_embeddings
    reach = _affordable_length(model, heads, context)

    def check_whole_context(method: Method) -> None:
        _check_long_prompt(method, reference, vocabulary, chunk, max(reach, chunk))
        if reach == context:
            return
        own = OwnCache(partial(_with_own_cache, model))
        try:
            check_late_positions(
                method, generator.causal_caches(), own, partial(_call, vocabulary, count=1), context
            )
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            # The model needs a kind of cache whose rows cannot be repeated, so there is no cheap way.
            _check_long_prompt(method, reference, vocabulary, chunk, context)

    script = Script(reference, list(_short_calls(vocabulary, chunk)))
    if source.dtype == torch.float32:
        program = traced_decoder(generator, script, {0: chunk}, check_whole_context)
    else:
        # In 16 bits, rounding would hide a fault of the cache.
        check_cached(generator, script)
        check_whole_context(generator)
        narrow([generator, reference], source.dtype)
        whole_chunk = ("prefilling", _call(vocabulary, 0, chunk))
        program = traced_decoder(generator, Script(generator, [*script.calls, whole_chunk]), {0: chunk})
    if isinstance(generator, StaticGenerator):
        declare_decoder(program, tokens=0, position=1)

    calibration = request.calibration
    if request.texts:
        calibration = [
            (torch.tensor([row]), torch.tensor([0]))
            for row in _rows_of(request.texts, source.tokenizer, context)
        ]
    if is_self_calibrated := calibration is None and request.quantize == "int4":
        # Which inputs of a layer are large hardly depends on the text: random tokens show it as well as any.
        calibration = [_call(vocabulary, 0, min(_USUAL_CHUNK, context))]
    stops = stop_tokens(model)
    settings: dict[str, Any] = {"generation": generation_settings(model)}
    if tokenizer is not None:
        stops = [token for token in dict.fromkeys([*stops, tokenizer.eos_token_id]) if token is not None]
        settings |= source.chat_settings()
    settings |= {"dtype": dtype_name(source.dtype)} if source.dtype != torch.float32 else {}
    record = TaskRecord(request.task, context, chunk, vocabulary, stops, settings, is_self_calibrated)
    calls = [*_short_calls(vocabulary, chunk), *_long_calls(record, window, reach)]
    return Prepared(
        {"forward": program},
        record,
        _metadata(record),
        {"forward": Script(reference, calls)},
        calibration,
        warnings,
    )


def _metadata(record: TaskRecord) -> dict[str, Any]:
    """The methods that ExecuTorch's runner asks."""
    return {
        "get_max_seq_len": record.chunk,
        "get_max_context_len": record.context,
        "get_vocab_size": record.vocabulary,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        **({"get_eos_ids": record.stops} if record.stops else {}),
    }


def _call(vocabulary: int, position: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    random = torch.Generator().manual_seed(1000 * position + count)
    return torch.randint(vocabulary, (1, count), generator=random), torch.tensor([position])


def _short_calls(vocabulary: int, chunk: int) -> Iterator[Call]:
    length = min(6, chunk - 1)
    yield "prefilling", _call(vocabulary, 0, length)
    yield "decoding", _call(vocabulary, length, 1)
    yield "rewinding", _call(vocabulary, 2, 2)


def _affordable_length(model: Any, heads: int, context: int) -> int:
    return min(
        context, _MOST_MULTIPLICATIONS_TRIED // model.num_parameters(), isqrt(_MOST_SCORES_TRIED // heads)
    )


@torch.no_grad()
def _check_long_prompt(method: Method, reference: Uncached, vocabulary: int, chunk: int, length: int) -> None:
    """The prompt goes in whole chunks, and the model itself is run on it only once."""
    prompt, _ = _call(vocabulary, 0, length)

    def in_chunks(tokens: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return [method(tokens[:, at : at + chunk], torch.tensor([at])) for at in range(0, length, chunk)][-1]

    purpose = f"given {length} tokens: something in it changes with the position or the length"
    check_cached(in_chunks, Script(reference, [(purpose, (prompt, torch.tensor([0])))]))


def _long_calls(record: TaskRecord, window: int, reach: int) -> Iterator[Call]:
    """To the end of a short context, or else beyond the window, the first chunk and `reach` tokens."""
    wanted = max(min(window, _LONGEST_TRIED) + record.chunk, reach)
    if record.context <= 2 * _USUAL_CHUNK:
        wanted = record.context
    end = min(wanted, record.context - 1)
    for position in range(0, end, record.chunk):
        yield "prefilling", _call(record.vocabulary, position, min(record.chunk, end - position))
    yield "decoding", _call(record.vocabulary, end, 1)
    yield "rewinding", _call(record.vocabulary, end // 2, 1)
    yield "decoding", _call(record.vocabulary, end // 2 + 1, 1)


def _rows_of(texts: Sequence[str], tokenizer: Any, context: int) -> list[list[int]]:
    tokens = first_tokens(tokenizer, "\n\n".join(texts), _MOST_CALIBRATION_TOKENS)
    if len(tokens) < 2:
        raise UsageError("the calibration text is empty")
    length = min(_CALIBRATION_LENGTH, context)
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]
