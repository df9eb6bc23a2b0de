"""The tokenizer and the stop tokens of a GGUF file."""

import os
from collections.abc import Mapping
from typing import Any

from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.published.checkpoint import unreadable

TOKENS = "tokenizer.ggml.tokens"
_STOP_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# A file seldom lists the token that ends a turn, so llama.cpp knows these by their text.
_ENDS_OF_TURNS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
# These pre-tokenizers split off each digit, and then split as GPT-2's does.
_SINGLE_DIGITS = ("smollm", "starcoder")


def read_tokenizer(name: str, path: str, metadata: Mapping[str, Any]) -> Any:
    """Builds the tokenizer. transformers alone would split text as GPT-2 does for any rule that it lacks."""
    from tokenizers import pre_tokenizers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    rule = metadata.get("tokenizer.ggml.pre")
    is_byte_level = metadata.get("tokenizer.ggml.model") == "gpt2"
    if is_byte_level and rule not in ("gpt-2", *_SINGLE_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS):
        advice = "Name the tokenizer of the model that it was made from, with --tokenizer"
        raise unreadable(name, f"the pre-tokenizer {rule or 'default'}", advice)
    folder, file = os.path.split(path)
    tokenizer = library_of("hf").PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=file)
    if is_byte_level and rule in _SINGLE_DIGITS:
        backend = tokenizer.backend_tokenizer
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    return tokenizer


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    listed = [metadata[key] for key in _STOP_KEYS if key in metadata]
    named = [number for number, token in enumerate(metadata.get(TOKENS, ())) if token in _ENDS_OF_TURNS]
    return list(dict.fromkeys([*listed, *named]))
