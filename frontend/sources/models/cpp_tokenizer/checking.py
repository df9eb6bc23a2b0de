"""Compares one of ExecuTorch's C++ tokenizers with Hugging Face's, on texts of many kinds."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptekit.exir_ext.child_processes import run_child
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.verdict import Refusal

# The first is ASCII, so that each of its tokens can be decoded alone, as runners do.
PLAIN_TEXTS = {
    "English": "The quick brown fox doesn't jump over NASA's unbelievably lazy dogs, does it?",
    "digits": "In 2024, 1234567 people paid $3.50 (12%) for 1e-9 of x86_64 at 09:30",
    "accents": "Größe, Ångström, İstanbul, naïve café, Việt Nam",
    "combining marks": "cafe\N{COMBINING ACUTE ACCENT} and n\N{COMBINING TILDE}o",
    "compatibility characters": "\N{LATIN SMALL LIGATURE FI}ne, x\N{SUPERSCRIPT TWO}, 1\N{NO-BREAK SPACE}m…",
    "CJK": "日本語のテキストです。中文文本abc 한국어 문장",
    "other scripts": "Привет, мир! Ελληνικά مرحبا بالعالم नमस्ते दुनिया",
    "emoji": "nice\N{GRINNING FACE} and \N{THUMBS UP SIGN}\N{EMOJI MODIFIER FITZPATRICK TYPE-4} too",
    "repeated spaces": "two  spaces,   three, and\ta tab",
    "outer spaces": " a first and a last space ",
    "newlines": "one\ntwo\n\nthree\r\nfour\n",
    "code": 'def f(x):\n    return {"a": x**2}  # done',
    "control characters": "zero\N{ZERO WIDTH SPACE}width and soft\N{SOFT HYPHEN}ly",
    "long words": f"a {'long' * 30} word",
}
# Keyboards seldom give these, and only Unicode normalization changes them.
RARE_TEXTS = {
    "uncomposed Hangul": "\N{HANGUL CHOSEONG HIEUH}\N{HANGUL JUNGSEONG A}\N{HANGUL JONGSEONG NIEUN}",
    "unsorted marks": "Vie\N{COMBINING CIRCUMFLEX ACCENT}\N{COMBINING DOT BELOW}t",
}


@dataclass(frozen=True)
class CppFile:
    """A file for one of ExecuTorch's tokenizers."""

    contents: bytes
    # The C++ class that loads it.
    reader: str = "HFTokenizer"
    # The arguments with which `encode` adds the special tokens that the model expects around a text.
    bos: int = 1
    eos: int = 1


def marked_up_texts(tokenizer: Any) -> dict[str, str]:
    """Returns texts with the special tokens that an app writes, for a transformers tokenizer."""
    texts = {}
    if separator := tokenizer.sep_token or tokenizer.eos_token:
        texts["special tokens"] = f"Is it one?{separator}It is two. {separator} three"
    template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else ""
    if markers := [token for token in map(str, tokenizer.added_tokens_decoder.values()) if token in template]:
        texts["chat markup"] = "".join(f"{marker}user\nHello{marker}\n" for marker in markers)
    return texts


def differences(file: CppFile, reference: Any, texts: Mapping[str, str]) -> list[str]:
    """Lists what the C++ tokenizer does otherwise than `reference`, a `tokenizers.Tokenizer`.

    It raises a Refusal if the file does not load.
    """
    special = {number for number, token in reference.get_added_tokens_decoder().items() if token.special}
    encoded = [reference.encode(text).ids for text in texts.values()]
    rows = [[token for token in row if token not in special] for row in encoded]
    found = _run(file, list(texts.values()), rows)

    def is_decoded(text: str | None, row: list[int]) -> bool:
        # A tokenizer that decodes token by token cannot know to drop the first space.
        return text is not None and text.removeprefix(" ") == reference.decode(row).removeprefix(" ")

    results = zip(texts, found["encoded"], encoded, found["decoded"], rows, strict=True)
    misencoded = []
    misdecoded = []
    for kind, tokens, expected, text, row in results:
        if tokens != expected:
            misencoded.append(kind)
        if not is_decoded(text, row):
            misdecoded.append(kind)
    if not is_decoded(found["streamed"], rows[0]):
        misdecoded.append("tokens one by one")
    failures = {"gives other ids for": misencoded, "decodes other text for": misdecoded}
    return [f"{failure} {', '.join(kinds)}" for failure, kinds in failures.items() if kinds]


def _run(file: CppFile, texts: list[str], rows: list[list[int]]) -> dict[str, Any]:
    with ScratchFolder() as folder:
        path = folder / "tokenizer"
        path.write_bytes(file.contents)
        request = {"reader": file.reader, "path": str(path), "bos": file.bos, "eos": file.eos}
        (folder / "request.json").write_text(json.dumps(request | {"texts": texts, "rows": rows}))
        command: list[str | Path] = [
            sys.executable,
            "-P",
            Path(__file__).with_name("child.py"),
            "request.json",
        ]
        child = run_child(command, folder, os.environ)
    if child.returncode < 0:
        raise Refusal("it crashes or hangs on this one")
    if child.returncode:
        unsupported = re.search(r"Unsupported \w+ type: (\w+)", child.stderr)
        raise Refusal(f"it has no {unsupported[1]} step" if unsupported else "it fails to load this one")
    return json.loads(child.stdout.splitlines()[-1])
