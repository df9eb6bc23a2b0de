"""Reads a flatbuffer that may be damaged. The `flatbuffers` package checks neither bounds nor lengths."""

import struct
from typing import Any

from ptekit.exir_ext.errors import UsageError

# Tables, numbers and words of text. Parts can be referred to many times, so size alone is no limit.
MOST_ITEMS = 1 << 23


class Damaged(UsageError):
    """A file is not what its format says."""


class Flatbuffer:
    def __init__(self, data: bytes | memoryview, *, is_long: bool = False) -> None:
        """A long one, such as a log, may have as many items as its size allows."""
        self.data = memoryview(data)
        self._items_left = 2 * len(self.data) if is_long else min(MOST_ITEMS, 2 * len(self.data))

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def numbers(self, code: str, position: int, count: int = 1) -> tuple[Any, ...]:
        """`code` is that of the `struct` module."""
        return struct.unpack(f"<{count}{code}", self.bytes(position, count * struct.calcsize(f"<{code}")))

    def bytes(self, position: int, size: int) -> memoryview:
        if position < 0 or size < 0 or position + size > len(self.data):
            raise Damaged("it refers to bytes that it does not have")
        return self.data[position : position + size]

    def follow(self, position: int) -> int:
        return position + self.numbers("I", position)[0]

    def spend(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise Damaged("it describes more items than can be true, or than ptekit reads")


class Table:
    """Fields are read by slot. One that is absent is empty, or has its default."""

    def __init__(self, buffer: Flatbuffer, position: int) -> None:
        buffer.spend(1)
        self._buffer, self._position = buffer, position
        self._slots = position - buffer.numbers("i", position)[0]
        self._slot_count = (buffer.numbers("H", self._slots)[0] - 4) // 2

    def number(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self._field(slot)
        return self._buffer.numbers(code, position)[0] if position else default

    def numbers(self, slot: int, code: str) -> list[Any]:
        start, count = self._vector(slot)
        self._buffer.spend(count)
        return list(self._buffer.numbers(code, start, count))

    def blob(self, slot: int) -> memoryview:
        """Not copied, and so not read."""
        return self._buffer.bytes(*self._vector(slot))

    def text(self, slot: int) -> str:
        self._buffer.spend(len(blob := self.blob(slot)) // 8)
        return str(blob, errors="replace")

    def table(self, slot: int) -> "Table | None":
        position = self._field(slot)
        return Table(self._buffer, self._buffer.follow(position)) if position else None

    def tables(self, slot: int) -> list["Table"]:
        start, _ = self._vector(slot)
        offsets = enumerate(self.numbers(slot, "I"))
        return [Table(self._buffer, start + 4 * index + offset) for index, offset in offsets]

    def _field(self, slot: int) -> int:
        offset = self._buffer.numbers("H", self._slots + 4 + 2 * slot)[0] if slot < self._slot_count else 0
        return offset and self._position + offset

    def _vector(self, slot: int) -> tuple[int, int]:
        """Where its items start, and their count."""
        if not (position := self._field(slot)):
            return 0, 0
        start = self._buffer.follow(position)
        return start + 4, self._buffer.numbers("I", start)[0]
