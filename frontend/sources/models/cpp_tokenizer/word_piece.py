"""Writes a WordPiece tokenizer, such as BERT's, with only the steps that ExecuTorch's `HFTokenizer` has.

That class knows only BPE, but it looks each piece up whole before it merges. So the file has no merges, and
its pre-tokenizer does WordPiece's work:

1. It cuts the text into words, and puts a space before each. A token that starts a word is spelled with that
   space, and one that continues a word loses its `##`.
2. It cuts a word down to its space if it is too long, or has a character that no token covers. A lone space
   is not in the vocabulary, so it becomes the unknown token.
3. It cuts off the word's first token, and then the others, by regular expressions that prefer the longest.

The only step that can put a space before each word is ByteLevel, so all after that is in its alphabet.
"""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from ptekit.exir_ext.verdict import require
from ptekit.frontend.sources.models.cpp_tokenizer.steps import (
    NONCHARACTER,
    Step,
    flat_steps,
    matches_of,
    replacing,
    sequence,
    supported_steps,
)

# These normalizers work on one character at a time, so a table can take their place.
_CHARACTER_NORMALIZERS = ("BertNormalizer", "Lowercase", "NFD", "NFKD", "StripAccents")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": False}
# ByteLevel writes these bytes as the characters with their codes, and the others as those from 256 on.
_VISIBLE_BYTES = (*range(33, 127), *range(161, 173), *range(174, 256))
_HIDDEN_BYTES = sorted(set(range(256)) - set(_VISIBLE_BYTES))
_BYTE_CHARACTERS = {byte: 256 + number for number, byte in enumerate(_HIDDEN_BYTES)}
# With more tokens in a pattern, RE2 has no memory for its fast matcher, and logs that at each match.
_BYTES_PER_PATTERN = 20_000


def as_bpe(file: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Returns the new file. `tokenizer` is the `tokenizers.Tokenizer` of the old one."""
    for step in flat_steps(file, "normalizer"):
        require(step["type"] in _CHARACTER_NORMALIZERS, f"it has no WordPiece model or {step['type']} step")
    splitters = [step["type"] for step in flat_steps(file, "pre_tokenizer")]
    require(splitters == ["BertPreTokenizer"], "it has no WordPiece model")
    model = file["model"]
    prefix = model["continuing_subword_prefix"]
    added = {token["content"] for token in file["added_tokens"]}
    spellings = {
        token: token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else f" {token}"
        for token in model["vocab"]
        if token not in added
    }
    vocabulary = {
        _in_bytes(spellings[token]) if token in spellings else token: number
        for token, number in model["vocab"].items()
    }
    normalizers, loners = _character_table(tokenizer, alphabet=set("".join(spellings.values())))
    require(
        _can_spell_every_token(set(spellings.values()), loners),
        "it has no WordPiece model, and this one lacks tokens for single letters",
    )
    alone = _ranges(loners)
    words = matches_of(f"[{alone}]|[^ {alone}]+")
    pieces = _piece_steps(list(spellings.values()), model["max_input_chars_per_word"])
    return {
        **file,
        **supported_steps(file),
        "normalizer": sequence("normalizer", normalizers),
        "pre_tokenizer": sequence("pre_tokenizer", [words, _BYTE_LEVEL, *pieces]),
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "unk_token": model["unk_token"],
            "ignore_merges": True,
            "vocab": vocabulary,
            "merges": [],
        },
    }


def _character_table(tokenizer: Any, alphabet: set[str]) -> tuple[list[Step], set[str]]:
    """Returns steps that normalize as `tokenizer` does, and the characters that are words by themselves."""
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    sources = defaultdict(list)
    loners = set()
    for character in map(chr, range(sys.maxunicode + 1)):
        category = unicodedata.category(character)
        if category in ("Cn", "Cs"):
            continue
        normal = normalize(character)
        if category[0] not in "LC" or category == "Cc":
            # Between two letters, a space makes two words, and a punctuation mark three.
            count = len(tokenizer.pre_tokenizer.pre_tokenize_str(f"a{character}a"))
            if count == 2 and normal == character:
                normal = " "
            elif count == 3:
                loners.add(character)
        if normal == f" {character} ":
            loners.add(character)
        elif normal != character:
            sources[normal].append(character)

    # One step serves for all the characters that make a word unknown.
    merged: dict[str, list[str]] = defaultdict(list)
    for normal, characters in sources.items():
        if not (set(normal) <= alphabet or loners & set(normal)):
            merged[NONCHARACTER] += characters
        elif normal.strip() in loners and normal.strip() not in alphabet:
            merged[f" {NONCHARACTER} "] += characters
        else:
            merged[normal] += characters
    normalizers = [replacing(f"[{_ranges(characters)}]", normal) for normal, characters in merged.items()]
    return normalizers, loners


def _can_spell_every_token(spellings: set[str], loners: set[str]) -> bool:
    """Says whether each character of each token is a token too. Only then do they tell if a word is known."""
    # No word has one of the loners beside another character.
    usable = (spelling for spelling in spellings if loners.isdisjoint(spelling))
    needed = {single for spelling in usable for single in re.findall(" ?[^ ]", spelling)}
    return needed <= spellings and {spelling.startswith(" ") for spelling in needed} == {True, False}


def _piece_steps(spellings: list[str], longest_word: int) -> list[Step]:
    """Returns the pre-tokenizers that cut a word, with its space, into tokens."""
    space = _in_bytes(" ")
    first = _longest_of(spelling for spelling in spellings if len(spelling) == 2 and spelling[0] == " ")
    later = _longest_of(spelling for spelling in spellings if len(spelling) == 1)
    # UTF-8 starts no character with one of these bytes.
    trailing = _ranges(chr(_BYTE_CHARACTERS.get(byte, byte)) for byte in range(0x80, 0xC0))
    starts = [spelling for spelling in spellings if spelling.startswith(" ")]
    continuations = [spelling for spelling in spellings if not spelling.startswith(" ")]
    return [
        matches_of(f"{space}(?:[^{trailing}][{trailing}]*){{1,{longest_word}}}$|{space}"),
        matches_of(f"(?:{first})(?:{later})*$|{space}"),
        *(matches_of(f"{_longest_of(batch)}|.+") for batch in _batches(starts)),
        matches_of(f"{space}.*|{_longest_of(continuations)}"),
    ]


def _batches(starts: list[str]) -> list[list[str]]:
    """Divides the tokens that start words. Those with the same first letter stay together."""
    batches: list[list[str]] = []
    room = 0
    for _, group in groupby(sorted(starts), key=lambda spelling: spelling[:2]):
        spellings = list(group)
        size = len("".join(spellings).encode())
        if size > room:
            batches.append([])
            room = _BYTES_PER_PATTERN
        batches[-1] += spellings
        room -= size
    return batches


def _longest_of(spellings: Iterable[str]) -> str:
    """Returns a pattern for the longest of these texts. It is their trie, with greedy optional branches."""

    def branches(tails: list[str]) -> str:
        groups = groupby(filter(None, tails), key=lambda tail: tail[0])
        return "|".join(re.escape(head) + rest([tail[1:] for tail in group]) for head, group in groups)

    def rest(tails: list[str]) -> str:
        if len(tails) == 1:
            return re.escape(tails[0])
        return f"(?:{branches(tails)}){'' if tails[0] else '?'}"

    return branches(sorted(map(_in_bytes, spellings)))


def _in_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(_BYTE_CHARACTERS)


def _ranges(characters: Iterable[str]) -> str:
    """Returns what goes between the brackets of a class of these characters."""
    numbered = enumerate(sorted(map(ord, characters)))
    runs = ([code for _, code in run] for _, run in groupby(numbered, key=lambda pair: pair[1] - pair[0]))
    return "".join(rf"\x{{{run[0]:x}}}" + (rf"-\x{{{run[-1]:x}}}" if run[1:] else "") for run in runs)
