"""`feature-extraction`: a text's vector, as sentence-transformers computes it."""

from collections.abc import Iterator
from typing import Any

import torch

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.hubs import library_of
from ptekit.frontend.tasks.embedder import Embedder, Encode, is_static, steps_of
from ptekit.frontend.tasks.embedder_text import text_settings, tokens_read
from ptekit.frontend.tasks.prepared import Call, Prepared, Script, dynamic_lengths, first_difference
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.sentence_models import lists_modules, load_sentence_model, sentence_library
from ptekit.frontend.tasks.source import context_for, position_limit
from ptekit.frontend.tasks.tokenizer import load_tokenizer
from ptekit.frontend.tracing.modules import trace_module

# For a model that states no length. One that does gets that length, up to the second of these.
_USUAL_CONTEXT = 512
_LONGEST_USUAL_CONTEXT = 8192
_EXAMPLE_LENGTH = 7


def prepare(request: TaskRequest) -> Prepared:
    source = request.source
    model = load_sentence_model(source, request.wants_tokenizer)
    _give_padding_tokens(model)
    steps, features = steps_of(model)
    first = steps[0]
    require(
        is_static(first) or isinstance(first, sentence_library().base.modules.Transformer),
        f"its module {type(first).__name__} has no tokenizer.json form",
    )
    require("input_ids" in features, "it is no model of text")
    embedder = Embedder(steps, features, model.truncate_dim).eval()
    # The library may have changed the tokenizer, as it does for `do_lower_case`.
    source.tokenizer = _tokenizer_of(first)

    most = None
    settings = {}
    if request.wants_tokenizer:
        load_tokenizer(source.tokenizer, source.label)
        most = tokens_read(model, source.tokenizer, max(request.context or 0, _LONGEST_USUAL_CONTEXT))
        settings = text_settings(model, first, source.tokenizer, most)
    is_listed = lists_modules(source)
    usual = (most or _USUAL_CONTEXT) if is_listed else min(most or _USUAL_CONTEXT, _USUAL_CONTEXT)
    context = context_for(source, request.context, usual, None if is_static(first) else _limit(first.model))

    table = embedder.model if is_static(first) else first.model.get_input_embeddings()
    length = min(features.get("prompt_length", 0) + _EXAMPLE_LENGTH, context)
    reference = Encode(model, features)
    calls = list(_short_calls(table.num_embeddings, length))
    padded_first = ("padded on the left", _call(table.num_embeddings, length, padding=-2))
    if difference := first_difference(embedder, Script(reference, [*calls, padded_first])):
        raise Refusal(f"traced, its vector is {difference}")
    calls.append(("as long as the context", _call(table.num_embeddings, context)))

    example = calls[0][1]
    program = trace_module(embedder, example, dynamic_lengths(example, {0: context, 1: context}))
    warnings = []
    if not is_listed:
        pooling = getattr(steps[-1], "pooling_mode", "own")
        warnings.append(
            f"it has no modules.json, so it gets the default of sentence-transformers: {pooling} pooling, "
            "and no normalization"
        )
    calibration = request.calibration
    if request.texts:
        calibration = [(row, torch.ones_like(row)) for row in source.rows_of_lines(request.texts, context)]
    return Prepared(
        {"forward": program},
        TaskRecord(request.task, context, context, table.num_embeddings, [], settings),
        {"get_max_seq_len": context},
        {"forward": Script(reference, calls, are_independent=True)},
        calibration,
        warnings,
    )


def _give_padding_tokens(model: Any) -> None:
    """The library asks for one even for a single text, where it is never used."""
    for module in model.modules():
        tokenizer = getattr(module, "tokenizer", None) if hasattr(module, "processor") else None
        if tokenizer is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)


def _tokenizer_of(step: Any) -> Any:
    if is_static(step):
        return library_of("hf").PreTrainedTokenizerFast(tokenizer_object=step.tokenizer)
    return step.tokenizer


def _limit(model: Any) -> int | None:
    """RoBERTa and its kin number their positions from beyond the padding token."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    limit = position_limit(model.config)
    return limit and limit - (0 if skipped is None else skipped + 1)


def _call(vocabulary: int, length: int, padding: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask leaves out so many tokens at the end, or at the start if `padding` is negative."""
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(length + padding))
    places = torch.arange(length)[None]
    return tokens, ((places >= -padding) & (places < length - padding)).long()


def _short_calls(vocabulary: int, length: int) -> Iterator[Call]:
    yield "given a short text", _call(vocabulary, length)
    yield "padded on the right", _call(vocabulary, length, padding=2)
    if length <= _EXAMPLE_LENGTH:
        # With a prompt, no text is this short.
        yield "given one token", _call(vocabulary, 1)
