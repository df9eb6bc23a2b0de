"""`text-generation`: one method that takes a prompt in chunks, or a token, as ExecuTorch's LLM runner does."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.hubs import library_of
from ptekit.frontend.tasks.attention import use_attention
from ptekit.frontend.tasks.cached import CachedDecoder
from ptekit.frontend.tasks.prepared import Prepared, Script, first_difference, traced
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import context_for, position_limit, shallow_copy, stop_tokens

_USUAL_CONTEXT, _USUAL_CHUNK = 2048, 128
# Of one chunk's attention scores, which a backend allocates at their bounds.
_MOST_SCORES = 2**24
_OWN_ROWS, _OWN_LENGTH = 8, 40
_CALIBRATION_LENGTH, _MOST_CALIBRATION_TOKENS = 512, 8192
# `verify` fills a context, or passes a window, of up to this many tokens.
_LONGEST_TRIED = 1100


def _last_logits(model: Any, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
    keep = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model(input_ids=tokens, use_cache=False, **keep, **inputs).logits[:, -1]


def _from_position(model: Any, tokens: torch.Tensor, position: Any) -> torch.Tensor:
    return _last_logits(model, tokens, position_ids=(torch.arange(tokens.shape[1]) + position)[None])


class Generator(CachedDecoder):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__(model, lambda tokens: _from_position(model, tokens, 0), context)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.cached(lambda: _from_position(self.model, tokens, position), position)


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
    generator, reference = Generator(shallow_copy(model), context), Uncached(model)
    heads, vocabulary = (
        max(layer.heads for layer in generator.layers),
        model.get_input_embeddings().num_embeddings,
    )
    chunk = min(_USUAL_CHUNK, context, max(_MOST_SCORES // (heads * context) // 4 * 4, 4))

    program = traced(generator, _call(vocabulary, 0, 3), {0: chunk})
    if difference := first_difference(program, Script(reference, list(_short_calls(vocabulary, chunk)))):
        raise Refusal(difference)
    generator.clear()

    own_text, calibration = request.own_text, request.calibration
    if own_text is None and calibration is None and request.quantize == "int4":
        own_text = _written_by(model, vocabulary, min(_OWN_LENGTH, context))
    rows = own_text or (_rows_of(texts, source.tokenizer, context) if (texts := request.texts) else None)
    if rows:
        calibration = [(torch.tensor([row]), torch.tensor([0])) for row in rows]
    stops, settings = stop_tokens(model), {}
    if tokenizer is not None:
        stops = [token for token in dict.fromkeys([*stops, tokenizer.eos_token_id]) if token is not None]
        settings = {"special_tokens": tokenizer.special_tokens_map, "has_chat_template": bool(tokenizer.chat_template)}
    record = TaskRecord(request.task, context, chunk, vocabulary, stops, settings, own_text or [])
    reach = max(layer.window for layer in generator.layers)
    calls = [*_short_calls(vocabulary, chunk), *_long_calls(record, reach)]
    return Prepared(
        {"forward": program}, record, _metadata(record), {"forward": Script(reference, calls)}, calibration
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


def _short_calls(vocabulary: int, chunk: int) -> Iterator[tuple[str, Any]]:
    length = min(6, chunk - 1)
    yield "prefilling", _call(vocabulary, 0, length)
    yield "decoding", _call(vocabulary, length, 1)
    yield "rewinding", _call(vocabulary, 2, 2)


def _long_calls(record: TaskRecord, window: int) -> Iterator[tuple[str, Any]]:
    """To the end of a short context, or else beyond the window or the first chunk."""
    wanted = (
        record.context if record.context <= 2 * _USUAL_CHUNK else min(window, _LONGEST_TRIED) + record.chunk
    )
    end = min(wanted, record.context - 1)
    for position in range(0, end, record.chunk):
        yield "prefilling", _call(record.vocabulary, position, min(record.chunk, end - position))
    yield "decoding", _call(record.vocabulary, end, 1)
    yield "rewinding", _call(record.vocabulary, end // 2, 1)
    yield "decoding", _call(record.vocabulary, end // 2 + 1, 1)


@torch.no_grad()
def _written_by(model: Any, vocabulary: int, length: int) -> list[list[int]]:
    """Text like the model's own, which shows which inputs of each layer are large."""
    announce("letting the model write text to calibrate on")
    settings = library_of("hf").GenerationConfig(
        do_sample=True, top_k=50, max_length=length, min_length=length, pad_token_id=0
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        starts = torch.randint(vocabulary, (_OWN_ROWS, 1))
        return model.generate(starts, settings, attention_mask=torch.ones_like(starts)).tolist()


def _rows_of(texts: Sequence[str], tokenizer: Any, context: int) -> list[list[int]]:
    tokens = tokenizer("\n\n".join(texts))["input_ids"][:_MOST_CALIBRATION_TOKENS]
    if len(tokens) < 2:
        raise UsageError("the calibration text is empty")
    length = min(_CALIBRATION_LENGTH, context)
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]
