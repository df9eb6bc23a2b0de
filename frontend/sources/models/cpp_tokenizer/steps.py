"""Rewrites the steps of a BPE tokenizer.json as ones that ExecuTorch's `HFTokenizer` has.

| Key | Its steps |
|---|---|
| normalizer | Replace and Prepend. Its NFC is wrong. |
| pre_tokenizer | Split, Digits, ByteLevel |
| post_processor | TemplateProcessing. It ignores the others. |
| decoder | ByteLevel, Replace, ByteFallback, Fuse, Strip |
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

# One step, as tokenizer.json has it.
Step = dict[str, Any]
# For each key of the file that has steps, the key under which a `Sequence` lists them.
STEP_LISTS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# Unicode reserves this code point for a program's own use, so no text has it.
NONCHARACTER = "\ufdd0"


def supported_steps(file: Mapping[str, Any]) -> dict[str, Step | None]:
    """Returns the new value of each key that needs one. A step with no equivalent stays as it is."""
    old = {key: flat_steps(file, key) for key in STEP_LISTS}
    normalizers = [new for step in old["normalizer"] for new in _normalizers(step)]
    pre_tokenizers = old["pre_tokenizer"]
    if pre_tokenizers and pre_tokenizers[0]["type"] == "Metaspace":
        metaspace, *pre_tokenizers = pre_tokenizers
        normalizers += _space_markers(metaspace)
        if metaspace["split"]:
            marker = re.escape(metaspace["replacement"])
            pre_tokenizers.insert(0, matches_of(f"{marker}[^{marker}]*|[^{marker}]+"))
    new = {
        "normalizer": normalizers,
        "pre_tokenizer": pre_tokenizers,
        "post_processor": [new for step in old["post_processor"] for new in _post_processors(step)],
        "decoder": [new for step in old["decoder"] for new in _decoders(step)],
    }
    # An empty `Sequence` does not load.
    changed = [key for key in STEP_LISTS if new[key] != old[key] or (file.get(key) and not new[key])]
    return {key: sequence(key, new[key]) for key in changed}


def flat_steps(file: Mapping[str, Any], key: str) -> list[Step]:
    """Returns the steps under a key of the file, taken out of any `Sequence`."""
    step = file.get(key)
    if not step:
        return []
    if step.get("type", "Sequence") != "Sequence":
        return [step]
    return [inner for nested in step.get(STEP_LISTS[key], ()) for inner in flat_steps({key: nested}, key)]


def sequence(key: str, steps: Sequence[Step]) -> Step | None:
    return {"type": "Sequence", STEP_LISTS[key]: list(steps)} if steps else None


def replacing(pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def matches_of(pattern: str) -> Step:
    """Returns a pre-tokenizer that keeps only a pattern's matches, which is all that C++ can do with one."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}


def _normalizers(step: Step) -> list[Step]:
    """Replaces NFC, which in C++ drops accents, by a table of Unicode's compositions.

    The table neither composes Hangul from its letters nor sorts marks, which few texts need.
    """
    if step["type"] != "NFC":
        return [step]
    replaced = []
    composed = []
    for character in map(chr, range(0x10000)):
        codes = unicodedata.decomposition(character)
        normal = unicodedata.normalize("NFC", character)
        if normal != character:
            replaced.append((character, normal))
        elif codes and not codes.startswith("<"):
            composed.append(("".join(chr(int(code, 16)) for code in codes.split()), character))
    # A letter with two marks is composed from the letter with one.
    composed.sort(key=lambda pair: len(unicodedata.normalize("NFD", pair[1])))
    return [replacing(re.escape(old), new) for old, new in [*replaced, *composed]]


def _space_markers(metaspace: Step) -> list[Step]:
    """Returns normalizers that mark spaces, and the start of a text that has no space there."""
    marker = metaspace["replacement"]
    steps = [replacing(" ", marker)]
    if metaspace["prepend_scheme"] != "never":
        steps.append({"type": "Prepend", "prepend": NONCHARACTER})
        steps.append(replacing(f"{NONCHARACTER}{re.escape(marker)}?", marker))
    return steps


def _post_processors(step: Step) -> list[Step]:
    if step["type"] == "BertProcessing":
        return [_template(step, pair=[("cls", 0), ("A", 0), ("sep", 0), ("B", 1), ("sep", 1)])]
    if step["type"] == "RobertaProcessing":
        offsets = {"type": "ByteLevel", **{name: step[name] for name in ("trim_offsets", "add_prefix_space")}}
        return [offsets, _template(step, pair=[(part, 0) for part in ("cls", "A", "sep", "sep", "B", "sep")])]
    return [step]


def _template(step: Step, pair: Sequence[tuple[str, int]]) -> Step:
    """Returns a template with the step's `cls` and `sep`. `pair` has each part with its type id."""

    def piece(part: str, type_id: int) -> Step:
        if part in ("A", "B"):
            return {"Sequence": {"id": part, "type_id": type_id}}
        return {"SpecialToken": {"id": step[part][0], "type_id": type_id}}

    tokens = (step["cls"], step["sep"])
    return {
        "type": "TemplateProcessing",
        "single": [piece(part, 0) for part in ("cls", "A", "sep")],
        "pair": [piece(part, type_id) for part, type_id in pair],
        "special_tokens": {name: {"id": name, "ids": [number], "tokens": [name]} for name, number in tokens},
    }


def _decoders(step: Step) -> list[Step]:
    if step["type"] == "Metaspace":
        return [{"type": "Replace", "pattern": {"String": step["replacement"]}, "content": " "}]
    # Runners decode one token at a time, and this would take the space from before every word.
    if step["type"] == "Strip" and step["content"] == " ":
        return []
    return [step]
