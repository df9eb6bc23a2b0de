"""Reads the times in an ETDump, and gives them to a method's steps."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.checks import check_at
from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer, Table
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.records.contents import Method, Step

_IDENTIFIER = b"ED00"
# The runtime's own clock ticks in nanoseconds, as do a GPU's timestamps once it has converted them.
_TICK = 1e-9
# The name under which a profile gives the time of a file's checks.
CHECKS = "checks of the inputs"
_DELEGATE, _OPERATOR = "DELEGATE_CALL", "OPERATOR_CALL"


@dataclass(frozen=True)
class Event:
    name: str
    instruction: int
    # A delegate's name for its own event.
    inner: str
    seconds: float


@dataclass(frozen=True)
class Trace:
    # With their `seconds`.
    steps: list[Step]
    # What is in no step, such as uploading inputs.
    other_seconds: dict[str, float]
    load_seconds: float | None
    run_seconds: list[float]
    # The delegates that timed none of their calls.
    opaque: list[str]


def read_trace(path: Path, method: Method) -> Trace:
    """Each time is a median. The first run compiles shaders, so it counts only if it is the only one."""
    blocks = _blocks(path)
    loads = [each.seconds for block in blocks for each in block if each.name == "Program::load_method"]
    runs = [block for block in blocks if any(each.name == "Method::execute" for each in block)]
    if not runs:
        raise UsageError(f"{path} records no run: was the runtime built with ET_EVENT_TRACER_ENABLED?")
    divided = [times for run in runs if (times := _divide(run, method)) is not None]
    if not divided:
        raise UsageError(
            f"{path} has other calls than {method.name}: is it from another export, or another --method?"
        )
    divided = divided[1:] or divided
    keys = dict.fromkeys(key for times in divided for key in times)
    medians = {key: statistics.median(times.get(key, 0) for times in divided) for key in keys}
    steps = [replace(step, seconds=medians.get(at)) for at, step in enumerate(method.steps)]
    timed = {step.instruction for step in steps if step.seconds is not None}
    opaque = {
        step.place: None for step in steps if step.identifier is not None and step.instruction not in timed
    }
    others = {key: seconds for key, seconds in medians.items() if isinstance(key, str) and key}
    return Trace(steps, others, loads[0] if loads else None, [times[""] for times in divided], list(opaque))


def _divide(run: Sequence[Event], method: Method) -> dict[int | str, float] | None:
    """Seconds by a step's position, by a name for other work, and under "" in all, if the steps match."""
    steps = method.steps
    inside: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        inside[step.instruction].append(at)
    seconds: dict[int | str, float] = defaultdict(float)
    positions: dict[tuple[int, int | None], int] = {}
    passed: Counter[int] = Counter()
    backends = cache(backend_for)
    for event in run:
        own = inside.get(event.instruction, [])
        if event.name == "Method::execute":
            seconds[""] += event.seconds
        elif event.name == _OPERATOR and check_at(method.checks, event.instruction):
            seconds[CHECKS] += event.seconds
        elif event.name in (_DELEGATE, _OPERATOR):
            if not own or (steps[own[0]].place in ("CPU", "copy")) != (event.name == _OPERATOR):
                return None
            if steps[own[0]].identifier is None and len(own) == 1:
                seconds[own[0]] += event.seconds
            elif not passed[event.instruction]:
                seconds[f"inside {steps[own[0]].place}"] += event.seconds
        elif own and event.inner and (backend := backends(steps[own[0]].place)):
            if not (found := backend.read_event(event.inner)):
                continue
            if found.identifier is None:
                seconds[found.name] += event.seconds
                continue
            if (key := (event.instruction, found.group)) not in positions:
                # Another exporter gives several calls one identifier, so their order tells them apart.
                later = range(passed[event.instruction], len(own))
                matches = (
                    at
                    for at in later
                    if (steps[own[at]].identifier, steps[own[at]].name) == (found.identifier, found.name)
                )
                if (match := next(matches, None)) is None:
                    return None
                positions[key], passed[event.instruction] = own[match], match + 1
            seconds[positions[key]] += event.seconds
    return seconds


def _blocks(path: Path) -> list[list[Event]]:
    """One for loading, and one for each run."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    # The runtime writes its length first.
    data = data[4:] if data[8:12] == _IDENTIFIER else data
    if data[4:8] != _IDENTIFIER:
        raise UsageError(f"{path} is not an ETDump")
    try:
        blocks = Flatbuffer(data, is_long=True).root().tables(1)
        return [[_event(timed) for event in block.tables(3) if (timed := event.table(0))] for block in blocks]
    except Damaged as error:
        raise Damaged(f"{path} is damaged or cut short: {error}") from None


def _event(table: Table) -> Event:
    ticks = max(table.number(7, "Q") - table.number(6, "Q"), 0)
    return Event(table.text(0), table.number(2, "i", -1), table.text(4), ticks * _TICK)
