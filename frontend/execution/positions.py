"""Tracks how much of a decoder's KV caches is filled, which a call's inputs alone do not tell.

A call writes its rows at a position, and attends to all rows before them. Later rows are invalid from
then on. So a position beyond the filled rows would read what no call has written.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.reader import Records


@dataclass
class _Cache:
    """One KV cache of a method, and the number of its rows that are filled."""

    # Messages use these names for one row, such as "token", and for the input that holds the position.
    row_name: str
    position_name: str
    # The numbers of the method's inputs that hold the new rows and their position.
    rows_input: int
    position_input: int
    capacity: int
    can_rewind: bool
    # What a message blames if the cache cannot rewind.
    state_name: str
    filled: int = 0

    def span_of(self, inputs: Sequence[Any]) -> range:
        """Returns the rows that a call writes, or raises a UsageError if they cannot be written."""
        start = int(inputs[self.position_input])
        span = range(start, start + inputs[self.rows_input].shape[1])
        if start < 0 or span.stop > self.capacity:
            raise UsageError(
                f"{counted(len(span), self.row_name)} at {self.position_name} {start} "
                f"would be outside the context of {self.capacity}"
            )
        if start > self.filled:
            raise UsageError(
                f"{self.position_name} {start} would leave a gap: the cache holds "
                f"{counted(self.filled, self.row_name)}, "
                f"so the next {self.position_name} is at most {self.filled}"
            )
        if 0 < start < self.filled and not self.can_rewind:
            raise UsageError(
                f"the model's {self.state_name} cannot go back to {self.position_name} {start}: "
                f"go on at {self.filled}, or start again at 0"
            )
        return span


class Positions:
    """Tracks the KV caches of one method. It accepts any call if the method is not a task's decoder."""

    def __init__(self, records: Records, method: Method) -> None:
        self._caches: list[_Cache] = []
        if records.task is None:
            return
        # A method takes its tokens first, and the new rows of any other cache just before their position.
        for number, name in enumerate(records.signature(method).input_names[1:], start=1):
            rows_shape = method.inputs[number - 1].shape
            if name == "position":
                row_name = "token"
                rows_input = 0
                capacity = records.task.context
            elif name.endswith("_position") and rows_shape:
                row_name = f"{name.removesuffix('_position')} row"
                rows_input = number - 1
                capacity = rows_shape[1]
            else:
                continue
            cache = _Cache(
                row_name,
                name,
                rows_input=rows_input,
                position_input=number,
                capacity=capacity,
                can_rewind=records.task.can_rewind,
                state_name="ring of keys" if records.task.settings.get("has_rings") else "recurrent state",
            )
            self._caches.append(cache)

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
            # The caches are untouched, since a token or a position is checked before any row is computed.
            raise
        except BaseException:
            # The call may have written some of its rows, so only the rows before them can be trusted.
            for cache, span in spans:
                cache.filled = span.start if cache.can_rewind else 0
            raise
        for cache, span in spans:
            cache.filled = span.stop


def positions_by_method(records: Records, methods: Sequence[Method]) -> dict[str, Positions]:
    """Returns a tracker for each method. Methods that share their KV caches share a tracker."""
    own = {method.name: Positions(records, method) for method in methods}
    task = records.task
    return {name: own.get(task.original_of(name), own[name]) for name in own} if task else own
