"""Reads YAML in any common encoding, within limits on its size, and keeps the line of every value."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ptekit.exir_ext.errors import UsageError

MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 32
# The most values that a file may have, counting an anchor's values at each of its uses.
MAX_VALUES = 200_000
_MAX_MESSAGE_LENGTH = 1000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Value:
    """A YAML node that knows its file and line. Its accessors take `what`, which names it in their errors."""

    path: Path
    node: yaml.Node
    # A hint about the whole file, which is appended to any error in it.
    hint: str = ""

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_null(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    def error(self, message: object) -> UsageError:
        # The message may quote a value of any size.
        return UsageError(f"{self.path}:{self.line}: {_shortened(str(message))}{self.hint}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this value's file and line to any UsageError that the block raises."""
        try:
            yield
        except UsageError as error:
            raise self.error(error) from None

    def text(self, what: str) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or self.is_null:
            raise self.error(f"{what} must be text")
        return self.node.value.strip()

    def items(self, what: str) -> list["Value"]:
        if not (self.is_null or isinstance(self.node, yaml.SequenceNode)):
            raise self.error(f"{what} must be a list")
        return [] if self.is_null else [Value(self.path, item, self.hint) for item in self.node.value]

    def fields(self, what: str) -> dict[str, "Value"]:
        """Returns a mapping's entries, including those that the merge key `<<` brings in."""
        if not (self.is_null or isinstance(self.node, yaml.MappingNode)):
            raise self.error(f"{what} must be a mapping")
        explicit: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for pair in [] if self.is_null else self.node.value:
            key, value = (Value(self.path, node, self.hint) for node in pair)
            name = key.text("a key")
            if name == "<<":
                sources = value.items(name) if isinstance(value.node, yaml.SequenceNode) else [value]
                for source in sources:
                    merged = source.fields(name) | merged
            elif explicit.setdefault(name, value) is not value:
                raise key.error(f"the key {name!r} appears twice")
        return merged | explicit

    def plain(self) -> Any:
        """Returns the value as plain lists, dicts and strings."""
        if isinstance(self.node, yaml.SequenceNode):
            return [item.plain() for item in self.items("it")]
        if isinstance(self.node, yaml.MappingNode):
            return {name: value.plain() for name, value in self.fields("it").items()}
        return None if self.is_null else self.text("it")


def read_yaml(path: Path) -> Value | None:
    """Returns a file's root value, or None if the file is empty."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path}:1: the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    # JSON's way of telling UTF-8, UTF-16 and UTF-32 apart needs no byte order mark. Anything that
    # does not decode is harmless in a comment, and fails as a name anywhere else.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        _check_limits(path, text)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = _shortened(f"{error.problem} {error.context or ''}".rstrip())
        raise UsageError(f"{path}:{line}: broken YAML: {problem}{_whitespace_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise UsageError(f"{path}:{line}: broken YAML: {error.reason}") from None
    return Value(path, root, _whitespace_hint(text)) if root else None


def _shortened(message: str) -> str:
    half = _MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:half]} … {message[-half:]}"


def _whitespace_hint(text: str) -> str:
    """Returns a hint at the first tab or unusual space where YAML accepts only plain spaces, if there is one.

    Editors and web pages insert such characters, and they cannot be seen.
    """
    match = re.search(r"^ *\t|^[^#\n]*?[^\S \t\r\n]", text, re.MULTILINE)
    if not match:
        return ""
    character = match[0][-1]
    name = "tab" if character == "\t" else unicodedata.name(character, "control code").lower()
    line = text.count("\n", 0, match.start()) + 1
    return f". Line {line} has a {name}: use plain spaces"


@dataclass
class _OpenCollection:
    """A list or a mapping whose end has not been parsed yet."""

    anchor: str | None
    # The number of values that came before the collection.
    count_before: int
    # The height of its tallest child so far. A scalar has the height 0.
    child_height: int = 0


def _check_limits(path: Path, text: str) -> None:
    """Checks depth and size on the stream of parser events, before anything is built or expanded."""
    count = 0
    stack: list[_OpenCollection] = []
    # Maps each anchor to the number of values in its collection, and to that collection's height.
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        fault = None
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            height = closed.child_height + 1
            anchored[closed.anchor] = (count - closed.count_before, height)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == collection.anchor for collection in stack):
                fault = f"the anchor {event.anchor!r} contains itself"
            size, height = anchored.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if stack:
            stack[-1].child_height = max(stack[-1].child_height, height)
        if len(stack) + height > MAX_DEPTH:
            fault = f"values are nested deeper than the limit of {MAX_DEPTH}"
        if count > MAX_VALUES:
            fault = f"with its anchors written out, the file has more than the limit of {MAX_VALUES} values"
        if fault:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(f"{path}:{line}: {fault}")
