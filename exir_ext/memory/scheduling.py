"""Orders steps so that little memory is alive at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ptekit.exir_ext.memory.liveness import Step

AnyStep = TypeVar("AnyStep", bound=Step)


def schedule(
    steps: Sequence[AnyStep], goals: Sequence[AnyStep], peak_bytes: Callable[[list[AnyStep]], int]
) -> list[AnyStep]:
    """Returns the steps in their own order, unless running each as late as possible lowers `peak_bytes`.

    `goals` are the steps that give an output or have a side effect. A step that none of them needs may be
    dropped. No read is moved across a write to the same value.
    """
    return min(list(steps), _as_late_as_possible(steps, goals), key=peak_bytes)


def _as_late_as_possible(steps: Sequence[AnyStep], goals: Sequence[AnyStep]) -> list[AnyStep]:
    """Returns an order in which each step comes just before the first step that needs it."""
    earlier = _prerequisites(steps)
    positions = {step: index for index, step in enumerate(steps)}
    ordered: dict[AnyStep, None] = {}
    stack = list(reversed(goals))
    while stack:
        if missing := [step for step in earlier[stack[-1]] if step not in ordered]:
            # The latest goes first. It tends to end the longest chain, so the others' results wait less.
            stack += sorted(missing, key=positions.__getitem__)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _prerequisites(steps: Sequence[AnyStep]) -> dict[AnyStep, list[AnyStep]]:
    """Returns the steps that must run before each step.

    A step follows the last writers of the values that it accesses, and the readers of what it overwrites.
    """
    last_writers: dict[Any, AnyStep] = {}
    readers: dict[Any, list[AnyStep]] = defaultdict(list)
    earlier = {}
    for step in steps:
        accessed = (*step.reads(), *step.writes())
        earlier[step] = [last_writers[value] for value in accessed if value in last_writers]
        for value in step.writes():
            earlier[step] += readers.pop(value, ())
            last_writers[value] = step
        for value in step.reads():
            readers[value].append(step)
    return earlier
