"""Loads a task's tokenizer, and serializes it for saving beside the program."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.hubs import library_of

# The parts of a tokenizer.json that transformers builds afresh, whatever the model's own file says.
_STEPS = ("normalizer", "pre_tokenizer", "decoder")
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


def load_tokenizer(given: Any, label: str) -> Any:
    """Returns the tokenizer that `given` is, or that it names as a hub's model or a folder.

    `label` names the model in an error.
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
    if not hasattr(tokenizer, "backend_tokenizer"):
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


@dataclass(frozen=True)
class SavedTokenizer:
    # The contents of the tokenizer.json.
    text: str
    # The steps with which transformers replaces the file's, by their keys there.
    replaced_steps: dict[str, Any]


def serialize_tokenizer(tokenizer: Any) -> SavedTokenizer:
    """Serializes a tokenizer, if possible with only the types of step in the model's own tokenizer.json.

    ExecuTorch's tokenizer knows only some types. It reads Llama 2's own file, but not the `Metaspace` step
    that transformers builds in place of that file's normalizer.
    """
    plain = copy.deepcopy(tokenizer.backend_tokenizer)
    plain.no_truncation()
    plain.no_padding()
    text = plain.to_str()
    rebuilt = json.loads(text)
    original = _original_file(tokenizer)
    if original is None or _step_types(rebuilt) <= _step_types(original):
        return SavedTokenizer(text, {})
    original_steps = {key: original.get(key) for key in _STEPS}
    for steps in (original_steps, _without_prefix_space(original_steps)):
        candidate = json.dumps(rebuilt | steps, ensure_ascii=False, separators=(",", ":"))
        if _agree(type(plain).from_str(candidate), plain):
            replaced = {key: rebuilt[key] for key in _STEPS if rebuilt[key] != steps[key]}
            return SavedTokenizer(candidate, replaced)
    return SavedTokenizer(text, {})


def _original_file(tokenizer: Any) -> dict[str, Any] | None:
    """Returns the model's own tokenizer.json, or None if it cannot be read.

    A tokenizer that the caller loaded may have come from a folder that has since been deleted.
    """
    try:
        return json_in(tokenizer.name_or_path, "tokenizer.json") if tokenizer.name_or_path else None
    except UsageError:
        return None


def _step_types(file: dict[str, Any]) -> set[str]:
    return {kind for key in _STEPS for kind in _types_in(file.get(key))} - {"Sequence"}


def _types_in(step: Any) -> set[str]:
    """Returns the type of a step, and those of the steps nested in it."""
    if not isinstance(step, dict):
        return set()
    types = {step.get("type", "Sequence")}
    for value in step.values():
        if isinstance(value, list):
            for nested in value:
                types |= _types_in(nested)
    return types


def _without_prefix_space(steps: dict[str, Any]) -> dict[str, Any]:
    """Returns the steps as `add_prefix_space=False` changes them: no first space is added or stripped."""
    changed = copy.deepcopy(steps)
    for key, kind in (("normalizer", "Prepend"), ("decoder", "Strip")):
        if inner := (changed[key] or {}).get(f"{key}s"):
            inner[:] = [step for step in inner if step["type"] != kind]
    return changed


def _agree(one: Any, other: Any) -> bool:
    """Says whether two tokenizers encode and decode `ORDINARY_TEXTS` alike."""

    def results(tokenizer: Any) -> Sequence[tuple[list[int], str]]:
        rows = [tokenizer.encode(text).ids for text in ORDINARY_TEXTS]
        return [(row, tokenizer.decode(row)) for row in rows]

    return results(one) == results(other)
