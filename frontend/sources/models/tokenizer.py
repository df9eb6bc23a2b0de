"""Loads a task's tokenizer."""

import os
from typing import Any

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.hubs import library_of

# Two tokenizers that agree on these are taken to agree on ordinary text.
ORDINARY_TEXTS = (
    "Hello, world! It's 12345.67 km to NASA's base.",
    "Two  spaces,\ta tab,\n\nnew lines, and a last space ",
    "Größe, cafe\N{COMBINING ACUTE ACCENT}, \N{LATIN SMALL LIGATURE FI}n, 日本語, мир, \N{GRINNING FACE}",
    "def f(x):\n    return x**2  # done",
)
_ADVICE = "Save one into its folder with save_pretrained, or name one with --tokenizer"
# Few tokens are longer than this.
_CHARACTERS_PER_TOKEN = 8


class NoTokenizer(UsageError):
    """The model comes with no tokenizer that can be saved."""


def load_tokenizer(given: Any, label: str, *, needs_json: bool = True) -> Any:
    """Returns the tokenizer that `given` is, or that it names as a hub's model or a folder.

    `label` names the model in an error. With `needs_json`, it must have a tokenizer.json form.
    """
    message = f"there is no tokenizer for {label}"
    tokenizer = given
    if given and isinstance(given, str | os.PathLike):
        try:
            tokenizer = _from_hub(os.fspath(given).removeprefix("hf:"))
        except PtekitError:
            raise
        except Exception as error:
            raise NoTokenizer(f"{message}: {first_line(error)}\n{_ADVICE}") from error
    # With no files, transformers makes one that knows only its special tokens.
    if not hasattr(tokenizer, "get_vocab") or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NoTokenizer(f"{message}. {_ADVICE}")
    if needs_json and not hasattr(tokenizer, "backend_tokenizer"):
        raise NoTokenizer(f"the tokenizer of {label}, {type(tokenizer).__name__}, has no tokenizer.json form")
    return tokenizer


def _from_hub(name: str) -> Any:
    transformers = library_of("hf")
    settings = json_in(name, "tokenizer_config.json") or {}
    # This raises an error if the file cannot be fetched, where transformers would go on without it.
    optional_file(name, "tokenizer.json")
    auto_map = settings.get("auto_map") or {}
    # Older files have the list of classes alone.
    custom_classes = auto_map.get("AutoTokenizer", ()) if isinstance(auto_map, dict) else auto_map
    for custom_class in filter(None, custom_classes):
        # Some of these classes have since become part of transformers, under the same names.
        if not hasattr(transformers, custom_class.rpartition(".")[2].removesuffix("Fast")):
            raise UsageError(
                f"the tokenizer of hf:{name} is custom code ({custom_class}), and ptekit runs no code "
                "from a model's repository. If you trust it, load it yourself and pass it to ptekit.lower"
            )
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """Returns the first `count` tokens of a text.

    It tokenizes little more of the text than it needs, since a tokenizer takes hundreds of bytes a character.
    """
    length = _CHARACTERS_PER_TOKEN * count
    while True:
        tokens = tokenizer(text[:length], verbose=False)["input_ids"]
        # The cut may change the last few tokens.
        if length >= len(text) or len(tokens) >= 2 * count:
            return tokens[:count]
        length *= 2
