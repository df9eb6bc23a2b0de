"""How an embedder's text becomes tokens: what a file records of that, and how `ptekit run` follows it."""

import json
from collections.abc import Mapping
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend.records.task import PLACEHOLDER
from ptekit.frontend.sources.models.tokenizer import ORDINARY_TEXTS

# These are for truncating and padding, and are no arguments of a chat template.
_NOT_FOR_THE_TEMPLATE = ("restore_suffix", "truncation", "max_length", "padding")


def embedder_tokens(tokenizer: Any, settings: Mapping[str, Any], text: str) -> tuple[list[int], int]:
    """Returns a text's tokens under the recorded settings, and the number that truncation dropped."""
    max_tokens = settings.get("max_tokens")
    if "messages" in settings:
        escaped = json.dumps(text)[1:-1]
        messages = json.loads(settings["messages"].replace(PLACEHOLDER, escaped))
        variables = settings["special_tokens"] | settings["template_options"]
        text = tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if max_tokens and len(tokens) > max_tokens:
            raise UsageError(
                f"the prompt has {len(tokens)} tokens, and the model reads {max_tokens}: shorten it"
            )
        return tokens, 0
    text = settings["prefix"] + text
    # Only files from earlier releases set this. In others, the tokenizer does the lowercasing.
    if settings.get("lower_case"):
        text = text.lower()
    options = {"add_special_tokens": settings.get("add_special_tokens", True), "verbose": False}
    all_tokens = tokenizer.encode(text, **options)
    tokens = (
        tokenizer.encode(text, truncation=True, max_length=max_tokens, **options)
        if max_tokens
        else all_tokens
    )
    return tokens, len(all_tokens) - len(tokens)


def tokens_read(model: Any, tokenizer: Any, bound: int) -> int | None:
    """Returns the length to which `encode` truncates a text, or None if that is above the bound."""
    length = len(_library_tokens(model, _text_of(tokenizer, bound + 1)))
    return length if length <= bound else None


def text_settings(model: Any, first_step: Any, tokenizer: Any, most: int | None) -> dict[str, Any]:
    """Returns the settings to record for `embedder_tokens`.

    Raises a Refusal unless they reproduce the library's tokens.
    """
    prompt = default_prompt(model)
    settings = {
        "prefix": prompt,
        "lower_case": False,
        "max_tokens": most,
        "truncation_side": tokenizer.truncation_side,
        "special_tokens": tokenizer.special_tokens_map,
    }
    options = getattr(first_step, "processing_kwargs", {})
    texts = [*ORDINARY_TEXTS, f" {_text_of(tokenizer, 2)} "]
    if "message" in getattr(first_step, "modality_config", ()):
        settings |= _chat_settings(first_step.input_formatter, prompt, options.get("chat_template", {}))
        texts = [text for text in texts if not most or len(_library_tokens(model, text)) < most]
    else:
        # A static embedder adds no special tokens, and has no options.
        default = hasattr(first_step, "processing_kwargs")
        settings["add_special_tokens"] = options.get("text", {}).get("add_special_tokens", default)
        texts.append(f"{ORDINARY_TEXTS[0]} {_text_of(tokenizer, most or 1)}")
    for text in texts:
        tokens, _ = embedder_tokens(tokenizer, settings, text)
        require(
            tokens == _library_tokens(model, text),
            "it prepares a text in a way that its tokenizer and its prompt do not describe",
        )
    return settings


def _chat_settings(formatter: Any, prompt: str, options: Mapping[str, Any]) -> dict[str, Any]:
    conversations = formatter.batch_to_message("text", {"text": [PLACEHOLDER]})[1]["message"]
    if prompt:
        conversations = formatter.prepend_prompt_to_messages(conversations, prompt)
    return {
        "messages": json.dumps(conversations[0], ensure_ascii=False),
        "template_options": {
            key: value for key, value in options.items() if key not in _NOT_FOR_THE_TEMPLATE
        },
    }


def default_prompt(model: Any) -> str:
    return model.prompts.get(model.default_prompt_name) or ""


def _library_tokens(model: Any, text: str) -> list[int]:
    return model.preprocess([text], prompt=default_prompt(model) or None)["input_ids"].flatten().tolist()


def _text_of(tokenizer: Any, count: int) -> str:
    """Returns a text of at least `count` tokens, which repeats a word that the tokenizer knows."""
    words = (tokenizer.decode([token], skip_special_tokens=True).strip() for token in range(len(tokenizer)))
    word = next(filter(str.isalnum, words), "a")
    return " ".join([word] * count)
