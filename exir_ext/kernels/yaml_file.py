"""Reads YAML as people save it, within limits, and knows the line of every value."""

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
# With every anchor written out at each of its uses.
MAX_VALUES = 200_000
_LONGEST_MESSAGE = 1000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Value:
    path: Path
    node: yaml.Node
    # About the whole file, for any error in it.
    hint: str = ""

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_null(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    def error(self, message: object) -> UsageError:
        # It may quote a value of any size.
        return UsageError(f"{self.path}:{self.line}: {_shortened(str(message))}{self.hint}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives an error raised inside this value's file and line."""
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
        if not (self.is_null or isinstance(self.node, yaml.MappingNode)):
            raise self.error(f"{what} must be a mapping")
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for pair in [] if self.is_null else self.node.value:
            key, value = (Value(self.path, node, self.hint) for node in pair)
            if (name := key.text("a key")) == "<<":
                for source in value.items(name) if isinstance(value.node, yaml.SequenceNode) else [value]:
                    merged = source.fields(name) | merged
            elif own.setdefault(name, value) is not value:
                raise key.error(f"the key {name!r} appears twice")
        return merged | own

    def plain(self) -> Any:
        """As lists, dicts and text."""
        if isinstance(self.node, yaml.SequenceNode):
            return [item.plain() for item in self.items("it")]
        if isinstance(self.node, yaml.MappingNode):
            return {name: value.plain() for name, value in self.fields("it").items()}
        return None if self.is_null else self.text("it")


def read_yaml(path: Path) -> Value | None:
    """None for a file with nothing in it."""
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
        raise UsageError(f"{path}:{line}: broken YAML: {problem}{_blank_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise UsageError(f"{path}:{line}: broken YAML: {error.reason}") from None
    return Value(path, root, _blank_hint(text)) if root else None


def _shortened(message: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"


def _blank_hint(text: str) -> str:
    """Editors and web pages put these where YAML takes spaces only, and they cannot be seen."""
    if not (found := re.search(r"^ *\t|^[^#\n]*?[^\S \t\r\n]", text, re.MULTILINE)):
        return ""
    blank = (
        "a tab" if found[0].endswith("\t") else f"a {unicodedata.name(found[0][-1], 'control code').lower()}"
    )
    return f". Line {text.count(chr(10), 0, found.start()) + 1} has {blank}: use plain spaces"


def _check_limits(path: Path, text: str) -> None:
    """On the stream of events, before anything is built or expanded."""
    count = 0
    # Each open list or mapping: its anchor, the count before it, and the depth of its deepest child.
    stack: list[tuple[str | None, int, list[int]]] = []
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        fault, height = None, 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, count, [0]))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = stack.pop()
            height = deepest[0] + 1
            anchored[anchor] = count - before, height
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in stack):
                fault = f"the anchor {event.anchor!r} contains itself"
            size, height = anchored.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if stack:
            stack[-1][2][0] = max(stack[-1][2][0], height)
        if len(stack) + height > MAX_DEPTH:
            fault = f"values are nested deeper than the limit of {MAX_DEPTH}"
        if count > MAX_VALUES:
            fault = f"with its anchors written out, the file has more than the limit of {MAX_VALUES} values"
        if fault:
            raise UsageError(f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}: {fault}")
