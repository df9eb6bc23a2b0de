"""Writes a Unigram tokenizer, such as T5's, as the SentencePiece model that ExecuTorch's `SPTokenizer` reads.

A model's own SentencePiece file would not do, since transformers may number its tokens otherwise. The format
is the protocol buffer `ModelProto`, of SentencePiece's `sentencepiece_model.proto`.
"""

import base64
import re
import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from ptekit.exir_ext.verdict import require
from ptekit.frontend.sources.models.cpp_tokenizer.checking import CppFile
from ptekit.frontend.sources.models.cpp_tokenizer.steps import flat_steps

# The number of each field that is written, for each type of message.
_MODEL = {"pieces": 1, "trainer_spec": 2, "normalizer_spec": 3}
_PIECE = {"piece": 1, "score": 2, "type": 3}
_TRAINER = {"byte_fallback": 35, "unk_piece": 45, "bos_piece": 46, "eos_piece": 47}
_NORMALIZER = {"precompiled_charsmap": 2, "add_dummy_prefix": 3, "remove_extra_whitespaces": 4}


class _PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    BYTE = 6


def as_sentence_piece(file: Mapping[str, Any], tokenizer: Any) -> CppFile:
    """Returns the model. `tokenizer` is the `tokenizers.Tokenizer` of the file."""
    model = file["model"]
    steps = {step["type"]: step for key in ("normalizer", "pre_tokenizer") for step in flat_steps(file, key)}
    require("Metaspace" in steps and model["unk_id"] is not None, "it has no Unigram model")
    example = tokenizer.encode("a")
    start = example.special_tokens_mask.index(0)
    before = example.tokens[:start]
    after = example.tokens[start + example.special_tokens_mask.count(0) :]
    trainer = _message(
        _TRAINER,
        byte_fallback=model["byte_fallback"],
        unk_piece=model["vocab"][model["unk_id"]][0],
        bos_piece=before[0] if before else None,
        eos_piece=after[-1] if after else None,
    )
    normalizer = _message(
        _NORMALIZER,
        precompiled_charsmap=base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or ""),
        add_dummy_prefix=steps["Metaspace"]["prepend_scheme"] != "never",
        remove_extra_whitespaces=tokenizer.encode("a  a").ids == tokenizer.encode("a a").ids,
    )
    pieces = b"".join(_message(_MODEL, pieces=piece) for piece in _pieces(file))
    contents = pieces + _message(_MODEL, trainer_spec=trainer, normalizer_spec=normalizer)
    return CppFile(contents, reader="SPTokenizer", bos=len(before), eos=len(after))


def _pieces(file: Mapping[str, Any]) -> list[bytes]:
    model = file["model"]
    added = {token["id"]: token for token in file["added_tokens"]}
    beyond = [(added[number]["content"], 0) for number in sorted(added) if number >= len(model["vocab"])]
    pieces = []
    for number, (piece, score) in enumerate([*model["vocab"], *beyond]):
        if number == model["unk_id"]:
            kind = _PieceType.UNKNOWN
        elif number in added:
            kind = _PieceType.CONTROL if added[number]["special"] else _PieceType.USER_DEFINED
        elif model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            kind = _PieceType.BYTE
        else:
            kind = _PieceType.NORMAL
        pieces.append(_message(_PIECE, piece=piece, score=float(score), type=kind))
    return pieces


def _message(numbers: Mapping[str, int], **fields: int | float | str | bytes | None) -> bytes:
    """Encodes fields as a protocol buffer. The last three bits of a key say how its value is encoded."""
    encoded = b""
    for name, value in fields.items():
        key = numbers[name] << 3
        if isinstance(value, int):
            encoded += _varint(key) + _varint(value)
        elif isinstance(value, float):
            encoded += _varint(key | 5) + struct.pack("<f", value)
        elif value:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(key | 2) + _varint(len(data)) + data
    return encoded


def _varint(number: int) -> bytes:
    """Encodes seven bits to a byte, the lowest first. The top bit says that more follow."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
