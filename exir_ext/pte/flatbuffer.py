"""Reads a flatbuffer that may be damaged. The `flatbuffers` package checks neither bounds nor lengths."""

import struct
from typing import Any

from ptekit.exir_ext.errors import UsageError

# The most items that are read from one flatbuffer. An item is a table, a number or 8 bytes of text. One part
# can be referred to many times, so a file's size alone does not limit the work.
MAX_ITEMS = 1 << 23


class Damaged(UsageError):
    """The error for a file that does not follow its format."""


class Flatbuffer:
    """The bytes of a flatbuffer, with checks on bounds and a budget of items to read."""

    def __init__(self, data: bytes | memoryview, *, is_long: bool = False) -> None:
        """Sets the budget. With `is_long`, as for a log, only the buffer's size limits it."""
        self.data = memoryview(data)
        self._items_left = 2 * len(self.data) if is_long else min(MAX_ITEMS, 2 * len(self.data))

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def numbers(self, code: str, position: int, count: int = 1) -> tuple[Any, ...]:
        """Reads `count` numbers, whose type is given as a code of the `struct` module."""
        return struct.unpack(f"<{count}{code}", self.bytes(position, count * struct.calcsize(f"<{code}")))

    def bytes(self, position: int, size: int) -> memoryview:
        if position < 0 or size < 0 or position + size > len(self.data):
            raise Damaged("it refers to bytes that it does not have")
        return self.data[position : position + size]

    def follow(self, position: int) -> int:
        """Returns the position to which the offset at `position` points."""
        return position + self.numbers("I", position)[0]

    def spend(self, items: int) -> None:
        """Takes items from the budget, and raises a Damaged error once that is exhausted."""
        self._items_left -= items
        if self._items_left < 0:
            raise Damaged("it describes more items than can be true, or than ptekit reads")


class Table:
    """A table whose fields are read by slot. A field that is absent is empty, or has its default."""

    def __init__(self, buffer: Flatbuffer, position: int) -> None:
        buffer.spend(1)
        self._buffer = buffer
        self._position = position
        # A vtable holds its own size and the table's, and then each slot's offset, all as 2-byte numbers.
        self._vtable = position - buffer.numbers("i", position)[0]
        self._slot_count = (buffer.numbers("H", self._vtable)[0] - 4) // 2

    def number(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self._field_position(slot)
        return self._buffer.numbers(code, position)[0] if position else default

    def numbers(self, slot: int, code: str) -> list[Any]:
        start, count = self._vector(slot)
        self._buffer.spend(count)
        return list(self._buffer.numbers(code, start, count))

    def blob(self, slot: int) -> memoryview:
        """Returns a view of a vector of bytes, without reading it."""
        return self._buffer.bytes(*self._vector(slot))

    def text(self, slot: int) -> str:
        blob = self.blob(slot)
        self._buffer.spend(len(blob) // 8)
        return str(blob, errors="replace")

    def table(self, slot: int) -> "Table | None":
        position = self._field_position(slot)
        return Table(self._buffer, self._buffer.follow(position)) if position else None

    def tables(self, slot: int) -> list["Table"]:
        start, _ = self._vector(slot)
        offsets = enumerate(self.numbers(slot, "I"))
        return [Table(self._buffer, start + 4 * index + offset) for index, offset in offsets]

    def _field_position(self, slot: int) -> int:
        """Returns where a field lies in the buffer, or 0 if it is absent."""
        if slot >= self._slot_count:
            return 0
        offset = self._buffer.numbers("H", self._vtable + 4 + 2 * slot)[0]
        return self._position + offset if offset else 0

    def _vector(self, slot: int) -> tuple[int, int]:
        """Returns where a vector's items start, and their count."""
        if not (position := self._field_position(slot)):
            return 0, 0
        start = self._buffer.follow(position)
        return start + 4, self._buffer.numbers("I", start)[0]
