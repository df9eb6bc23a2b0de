"""Finds when each value of a sequence of steps needs memory."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

Value = TypeVar("Value")


class Step(Protocol):
    """A call or an instruction of a backend's own graph. Steps and their values must be hashable."""

    def reads(self) -> Iterable[Any]: ...

    def writes(self) -> Iterable[Any]: ...


class Lifetime(NamedTuple):
    """Says that `size` bytes are needed from the step `first` to the step `last`.

    Both ends are inclusive, so a step's operand and its result never share memory.
    """

    first: int
    last: int
    size: int

    def overlaps(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(
    steps: Sequence[Step],
    size_of: Callable[[Value], int],
    inputs: Iterable[Value] = (),
    outputs: Iterable[Value] = (),
) -> dict[Value, Lifetime]:
    """Returns the lifetime of each input and of each value that a step writes, in order of their start.

    Inputs are written before the first step, at -1, and outputs are read after the last. A value that is only
    read, such as a weight, has no lifetime.
    """
    first = dict.fromkeys(inputs, -1)
    last = dict(first)
    for time, step in enumerate(steps):
        last.update((value, time) for value in step.reads() if value in first)
        for value in step.writes():
            first.setdefault(value, time)
            last[value] = time
    last.update(dict.fromkeys(outputs, len(steps)))
    return {value: Lifetime(start, last[value], size_of(value)) for value, start in first.items()}


def live_bytes(spans: Iterable[Lifetime], step_count: int) -> list[int]:
    """Returns the bytes that are alive during each step, and then after the last step."""
    changes = [0] * (step_count + 2)
    for first, last, size in spans:
        changes[max(first, 0)] += size
        changes[last + 1] -= size
    return list(accumulate(changes))[:-1]
