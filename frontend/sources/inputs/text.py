"""Reads a text file as editors save it, on Windows too."""

from pathlib import Path

import charset_normalizer

# Given several code pages, the detector often takes Western text for Central European.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Returns a file's text, with a line feed alone at the end of each line.

    Raises a ValueError if the file is not text in a known encoding.
    """
    with path.open("rb") as file:
        contents = file.read(most_bytes)
    if len(contents) == most_bytes:
        contents = _whole_characters(contents)
    # The default threshold would reject text with many symbols, such as code.
    match = charset_normalizer.from_bytes(contents, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match is None:
        raise ValueError("it is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark")
    text = str(match)
    if "\0" in text:
        raise ValueError("it holds NUL bytes, as a binary file does, or UTF-16 with no byte order mark")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _whole_characters(start: bytes) -> bytes:
    """Trims the start of a file so that it does not end within a character.

    In each of the encodings, a byte below 0x30 that ends a group of four also ends a character.
    """
    for end in range(len(start) // 4 * 4, 0, -4):
        if start[end - 1] < 0x30:
            return start[:end]
    return start
