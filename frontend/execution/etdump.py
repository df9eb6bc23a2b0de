"""Reads the times in an ETDump, and attributes them to a method's steps."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.checks import check_at
from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer, Table
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.records.contents import Method, Step

_IDENTIFIER = b"ED00"
# The runtime's own clock ticks in nanoseconds, as do a GPU's timestamps once it has converted them.
_SECONDS_PER_TICK = 1e-9
# The name under which a profile gives the time of a file's checks.
CHECKS = "checks of the inputs"

# The names of the runtime's own events.
_LOAD = "Program::load_method"
_EXECUTE = "Method::execute"
_DELEGATE_CALL = "DELEGATE_CALL"
_OPERATOR_CALL = "OPERATOR_CALL"

# The slots of the fields that are read from the tables of the ETDump schema.
_DUMP_BLOCKS = 1
_BLOCK_EVENTS = 3
_EVENT_PROFILE = 0
_PROFILE_NAME = 0
_PROFILE_INSTRUCTION = 2
_PROFILE_DELEGATE_LABEL = 4
_PROFILE_START = 6
_PROFILE_END = 7


@dataclass(frozen=True)
class Trace:
    """The times that an ETDump records for one method."""

    # The method's steps, with their `seconds` filled in.
    steps: list[Step]
    # The time of the work that is in no step, such as uploading inputs, by its name.
    other_seconds: dict[str, float]
    load_seconds: float | None
    run_seconds: list[float]
    # The ids of the delegates that timed none of their calls.
    untimed_delegates: list[str]


@dataclass(frozen=True)
class _Event:
    name: str
    instruction: int
    # The text with which a delegate labels an event of its own. It is empty for the runtime's events.
    delegate_label: str
    seconds: float


@dataclass
class _RunTimes:
    """The seconds of one run: in all, by the position of each step, and by the name of other work."""

    total: float = 0.0
    by_step: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    other: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def read_trace(path: Path, method: Method) -> Trace:
    """Returns the median times of a method's steps.

    The first run compiles shaders, so it counts only if it is the only one.
    """
    blocks = _read_blocks(path)
    load_times = [event.seconds for block in blocks for event in block if event.name == _LOAD]
    run_blocks = [block for block in blocks if any(event.name == _EXECUTE for event in block)]
    if not run_blocks:
        raise UsageError(f"{path} records no run: was the runtime built with ET_EVENT_TRACER_ENABLED?")
    attributed = (_attribute(block, method) for block in run_blocks)
    runs = [run for run in attributed if run is not None]
    if not runs:
        raise UsageError(
            f"{path} has other calls than {method.name}: is it from another export, or another --method?"
        )
    runs = runs[1:] or runs

    step_seconds = _medians([run.by_step for run in runs])
    steps = [replace(step, seconds=step_seconds.get(position)) for position, step in enumerate(method.steps)]
    timed_instructions = {step.instruction for step in steps if step.seconds is not None}
    untimed_delegates = [
        step.place
        for step in steps
        if step.identifier is not None and step.instruction not in timed_instructions
    ]
    return Trace(
        steps,
        other_seconds=_medians([run.other for run in runs]),
        load_seconds=load_times[0] if load_times else None,
        run_seconds=[run.total for run in runs],
        untimed_delegates=list(dict.fromkeys(untimed_delegates)),
    )


_Key = TypeVar("_Key")


def _medians(runs: Sequence[dict[_Key, float]]) -> dict[_Key, float]:
    """Returns the median time of each key. A run that lacks the key counts as zero."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: statistics.median(run.get(key, 0) for run in runs) for key in keys}


def _attribute(events: Sequence[_Event], method: Method) -> _RunTimes | None:
    """Divides one run's time among the method's steps, or returns None if the run is another method's."""
    steps = method.steps
    positions_by_instruction: dict[int, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        positions_by_instruction[step.instruction].append(position)
    times = _RunTimes()
    # The step that each group of a delegate's events belongs to, by the instruction and the group.
    position_by_group: dict[tuple[int, int | None], int] = {}
    # For each instruction, how many of its steps lie at or before the last one that matched an event.
    steps_passed: Counter[int] = Counter()
    cached_backend_for = cache(backend_for)

    for event in events:
        positions = positions_by_instruction.get(event.instruction, [])
        if event.name == _EXECUTE:
            times.total += event.seconds
        elif event.name == _OPERATOR_CALL and check_at(method.checks, event.instruction):
            times.other[CHECKS] += event.seconds
        elif event.name in (_DELEGATE_CALL, _OPERATOR_CALL):
            if not positions:
                return None
            first_step = steps[positions[0]]
            is_cpu_step = first_step.place in ("CPU", "copy")
            if is_cpu_step != (event.name == _OPERATOR_CALL):
                return None
            if first_step.identifier is None and len(positions) == 1:
                times.by_step[positions[0]] += event.seconds
            elif not steps_passed[event.instruction]:
                # The delegate timed none of its own calls, so only its whole time is known.
                times.other[f"inside {first_step.place}"] += event.seconds
        elif positions and event.delegate_label:
            backend = cached_backend_for(steps[positions[0]].place)
            call = backend.read_event(event.delegate_label) if backend else None
            if not call:
                continue
            if call.identifier is None:
                times.other[call.name] += event.seconds
                continue
            group = (event.instruction, call.group)
            if group not in position_by_group:
                # Another exporter gives several calls one identifier, so their order tells them apart.
                for index in range(steps_passed[event.instruction], len(positions)):
                    step = steps[positions[index]]
                    if step.identifier == call.identifier and step.name == call.name:
                        position_by_group[group] = positions[index]
                        steps_passed[event.instruction] = index + 1
                        break
                else:
                    return None
            times.by_step[position_by_group[group]] += event.seconds
    return times


def _read_blocks(path: Path) -> list[list[_Event]]:
    """Returns the profiling events of an ETDump, in one block for loading and one for each run."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    # The runtime puts the flatbuffer's length before it, in four bytes.
    if data[8:12] == _IDENTIFIER:
        data = data[4:]
    if data[4:8] != _IDENTIFIER:
        raise UsageError(f"{path} is not an ETDump")
    try:
        blocks = Flatbuffer(data, is_long=True).root().tables(_DUMP_BLOCKS)
        return [_read_events(block) for block in blocks]
    except Damaged as error:
        raise Damaged(f"{path} is damaged or cut short: {error}") from None


def _read_events(block: Table) -> list[_Event]:
    events = []
    for table in block.tables(_BLOCK_EVENTS):
        if profile := table.table(_EVENT_PROFILE):
            ticks = profile.number(_PROFILE_END, "Q") - profile.number(_PROFILE_START, "Q")
            event = _Event(
                name=profile.text(_PROFILE_NAME),
                instruction=profile.number(_PROFILE_INSTRUCTION, "i", -1),
                delegate_label=profile.text(_PROFILE_DELEGATE_LABEL),
                seconds=max(ticks, 0) * _SECONDS_PER_TICK,
            )
            events.append(event)
    return events
