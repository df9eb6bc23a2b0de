"""The text of a CTC model's tokens, which an app joins with no tokenizer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ptekit.exir_ext.verdict import require
from ptekit.frontend.sources.models.hubs import library_of

# A label holds a part of a character as its bytes, each written as SentencePiece does.
_BYTE = re.compile(rb"<0x([0-9A-F]{2})>")
_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Labels:
    """The text that each token adds to a transcript. The blank's is empty."""

    texts: Sequence[str]
    # Whether spaces before punctuation are removed, as by transformers' `clean_up_tokenization`.
    cleans_up_spaces: bool

    def decode(self, frames: Iterable[int], **_: Any) -> str:
        """Turns the likeliest token of each frame into text, as a CTC tokenizer's `decode` does."""
        joined = "".join(self.texts[token] for token, _ in groupby(frames)).encode()
        text = _BYTE.sub(lambda byte: bytes([int(byte[1], 16)]), joined).decode(errors="replace").strip()
        if self.cleans_up_spaces:
            return library_of("hf").PreTrainedTokenizerBase.clean_up_tokenization(None, text)
        return text


def labels_of(tokenizer: Any, count: int) -> Labels:
    """Learns the text of `count` tokens from how the tokenizer decodes each between two letters."""
    blank = tokenizer.pad_token_id
    require(blank is not None and blank < count, "its tokenizer has no padding token to serve as the blank")

    def decoded(*tokens: int) -> str:
        frames = [frame for token in tokens for frame in (token, blank)]
        return tokenizer.decode(frames, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    letter = next((token for token in range(min(count, len(tokenizer))) if decoded(token).isalpha()), None)
    require(letter is not None, "its tokenizer does not drop blanks, as one for CTC does")
    assert letter is not None
    before = decoded(letter)
    after = decoded(letter, letter).removeprefix(before)

    def text_of(token: int) -> str:
        text = decoded(letter, token, letter).removeprefix(before).removesuffix(after)
        return _as_bytes(tokenizer.convert_ids_to_tokens(token)) if _PARTIAL_CHARACTER in text else text

    texts = ["" if token == blank else text_of(token) for token in range(count)]
    return Labels(texts, bool(tokenizer.clean_up_tokenization_spaces))


def _as_bytes(token: str) -> str:
    """Writes out the bytes of a byte-level token. Any other token stays as it is."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    if _BYTE.fullmatch(token.encode()) or not set(token) <= byte_of.keys():
        return token
    return "".join(f"<0x{byte_of[character]:02X}>" for character in token)
