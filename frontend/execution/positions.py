"""Follows how much of a decoder's KV caches is filled, which a call's inputs alone do not tell.

A call writes its rows at a position, and attends to all rows before them. The rows after them are void from
then on. So a position beyond the filled rows would read what no call has written.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.exir_ext.wording import counted
from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.reader import Records


@dataclass
class _Cache:
    # What one of its rows stands for, and the name of its position, for messages.
    row: str
    position_name: str
    # The numbers of the method's inputs that hold the new rows and their position.
    rows_input: int
    position_input: int
    capacity: int
    filled: int = 0

    def span_of(self, inputs: Sequence[Any]) -> range:
        """The rows that a call writes. It raises a UsageError if they cannot be written."""
        start = int(inputs[self.position_input])
        span = range(start, start + inputs[self.rows_input].shape[1])
        if start < 0 or span.stop > self.capacity:
            raise UsageError(
                f"{counted(len(span), self.row)} at {self.position_name} {start} "
                f"would be outside the context of {self.capacity}"
            )
        if start > self.filled:
            raise UsageError(
                f"{self.position_name} {start} would leave a gap: the cache holds "
                f"{counted(self.filled, self.row)}, so the next {self.position_name} is at most {self.filled}"
            )
        return span


class Positions:
    """Follows the KV caches of one method. It accepts any call of a method that is no task's decoder."""

    def __init__(self, records: Records, method: Method) -> None:
        self._caches: list[_Cache] = []
        if records.task is None:
            return
        # A task's method takes the new rows of each cache just before their position.
        for number, name in enumerate(records.signature(method).input_names[1:], start=1):
            rows = method.inputs[number - 1].shape
            if name == "position":
                self._caches.append(_Cache("token", name, number - 1, number, records.task.context))
            elif name.endswith("_position") and rows:
                row = f"{name.removesuffix('_position')} row"
                self._caches.append(_Cache(row, name, number - 1, number, capacity=rows[1]))

    @property
    def is_decoder(self) -> bool:
        return bool(self._caches)

    def clear(self) -> None:
        for cache in self._caches:
            cache.filled = 0

    @contextmanager
    def advancing(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Checks a call's positions, and counts its rows once the block has made the call."""
        spans = [(cache, cache.span_of(inputs)) for cache in self._caches]
        try:
            yield
        except CallRejected:
            # A token or a position is looked up before any row is computed from it.
            raise
        except BaseException:
            for cache, span in spans:
                cache.filled = span.start
            raise
        for cache, span in spans:
            cache.filled = span.stop
