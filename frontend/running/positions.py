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
from ptekit.frontend.inspection.findings import Method
from ptekit.frontend.tasks.record import TaskRecord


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
    """Those of one method. It accepts any call of a method that is no decoder."""

    def __init__(self, task: TaskRecord | None, method: Method) -> None:
        self._caches: list[_Cache] = []
        if task and method.name == ("forward" if task.task == "text-generation" else "decoder"):
            self._caches.append(_Cache("token", "position", 0, 1, task.context))
        if task and method.name == "decoder" and (encoded := method.inputs[2].shape):
            self._caches.append(_Cache("encoded row", "encoded_position", 2, 3, encoded[1]))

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
