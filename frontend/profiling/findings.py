"""The profile of one program and the comparison of two, as text and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted, readable_count, readable_size, readable_time
from ptekit.frontend.execution.etdump import Trace, read_trace
from ptekit.frontend.inspection import shares
from ptekit.frontend.inspection.shares import Share
from ptekit.frontend.records.contents import Contents, Method

_TABLES = {
    "operator": shares.by_operator,
    "module": shares.by_module,
    "line": shares.by_line,
    "call": shares.by_call,
}
_COUNT_HEADINGS = f"{'calls':>7}{'moved (est.)':>14}{'weights (est.)':>16}{'ops (est.)':>12}"
_UNTIMED_DELEGATE = "{} timed none of its calls, as only a build with ET_EVENT_TRACER_ENABLED does"


@dataclass(frozen=True)
class Profile:
    """The size, the work and the times of one method of a file."""

    file: str
    size_bytes: int
    # The method's steps have times if they were measured.
    method: Method
    # The runtime or the device that gave the times. It is None if every figure is an estimate.
    measured_on: str | None = None
    load_seconds: float | None = None
    first_seconds: float | None = None
    run_seconds: Sequence[float] = ()
    # The time of the work that is in no step, such as uploading inputs, by its name.
    other_seconds: dict[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def estimated(cls, contents: Contents, method: str | None) -> Self:
        """Returns a profile without times, whose figures are counted from shapes."""
        size_bytes = contents.size_bytes + sum(contents.external_data.files.values())
        return cls(contents.file, size_bytes, contents.method(method))

    def with_trace(self, trace: Trace, measured_on: str) -> Self:
        return replace(
            self,
            method=replace(self.method, steps=trace.steps),
            measured_on=measured_on,
            load_seconds=trace.load_seconds,
            run_seconds=trace.run_seconds,
            other_seconds=trace.other_seconds,
            notes=[_UNTIMED_DELEGATE.format(name) for name in trace.untimed_delegates],
        )

    @property
    def total(self) -> Share:
        return Share.of("all", self.method.steps)

    def figures(self) -> dict[str, str]:
        """Returns the headline figures as text, by their labels."""
        total = self.total
        times = self.run_seconds
        copied = total.copied_bytes / (total.moved_bytes or 1)
        figures = {"size": readable_size(self.size_bytes)}
        if self.load_seconds is not None:
            figures["load"] = readable_time(self.load_seconds)
        if self.first_seconds is not None:
            figures["first run"] = readable_time(self.first_seconds)
        if times:
            figures["run"] = readable_time(statistics.median(times))
            figures["spread"] = (
                f"{readable_time(min(times))} to {readable_time(max(times))} in {counted(len(times), 'run')}"
            )
        return figures | {
            "calls": str(total.calls),
            "allocated": readable_size(self.method.allocated_bytes),
            "moved (est.)": f"{readable_size(total.moved_bytes)}, {copied:.0%} in copies",
            "operations (est.)": readable_count(total.operations),
        }

    def text(self, rows: int) -> str:
        """Returns the figures and the tables. Each table is cut to `rows` rows, unless that is 0."""
        basis = "estimated from shapes, and not measured"
        if self.measured_on:
            basis = f"measured on {self.measured_on}"
        lines = [f"{self.file}, method {self.method.name}: {basis}"]
        lines += [f"{label:<19}{text}" for label, text in self.figures().items()]
        lines += [f"  {readable_time(seconds):>10}  {name}" for name, seconds in self.other_seconds.items()]
        run_seconds = statistics.median(self.run_seconds) if self.total.seconds is not None else None
        for title, group in _TABLES.items():
            lines += _table_lines(title, group(self.method.steps), run_seconds, rows)
        lines += [f"note: {note}" for note in self.notes]
        if any(value.is_dynamic for value in self.method.inputs):
            lines.append("note: estimates are for the largest shapes")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        data = {name: value for name, value in vars(self).items() if name != "method"}
        data["method"] = self.method.name
        data["allocated_bytes"] = self.method.allocated_bytes
        data["total"] = asdict(self.total)
        data["calls"] = list(map(asdict, self.method.steps))
        for title, group in _TABLES.items():
            if title != "call":
                data[f"by_{title}"] = list(map(asdict, group(self.method.steps)))
        return data


@dataclass(frozen=True)
class Comparison:
    """The profiles of two programs, and how the second differs from the first."""

    profiles: list[Profile]
    # For each output of the second program, its error relative to the first's largest value, or else a
    # phrase for what is wrong.
    differences: list[float | str] | None = None
    ran_on: str | None = None
    # The second program's time divided by the first's.
    time_ratio: float | None = None
    # The relative uncertainty of `time_ratio`.
    doubt: float = math.inf

    def text(self) -> str:
        first, second = self.profiles
        left = {"": first.file, **first.figures()}
        right = {"": second.file, **second.figures()}
        width = max(map(len, left.values())) + 3
        lines = [f"{label:<19}{left[label]:<{width}}{right[label]}" for label in left]
        lines.append(f"\nthe second has {second.size_bytes / first.size_bytes:.3f} of the first's size")
        lines.append(self._time_line())
        for position, difference in enumerate(self.differences or ()):
            if isinstance(difference, str):
                lines.append(f"its output {position} {difference}")
            else:
                lines.append(f"its output {position} is within {difference:.0e} of the first's")
        lines += [f"note: {note}" for note in (*first.notes, *second.notes)]
        if self.ran_on:
            lines.append(f"ran on {self.ran_on}")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        doubt = self.doubt if math.isfinite(self.doubt) else None
        return {**vars(self), "profiles": [profile.as_dict() for profile in self.profiles], "doubt": doubt}

    def _time_line(self) -> str:
        if self.time_ratio is None:
            return "nothing was timed"
        line = f"it takes {self.time_ratio:.2f} of its time"
        if not math.isfinite(self.doubt):
            return f"{line}, in too few runs to tell"
        line += f", give or take {self.doubt:.0%}"
        if abs(math.log(self.time_ratio)) <= self.doubt:
            line += ": no clear difference"
        return line


def timed_method(contents: Contents, path: Path) -> Method:
    """Returns a method with the times from an ETDump, or from what `ptekit profile --json` printed."""
    if path.suffix.lower() != ".json":
        method = contents.method()
        return replace(method, steps=read_trace(path, method).steps)
    try:
        data = json.loads(path.read_bytes())
        method = contents.method(data["method"])
        calls = data["calls"]
        if [call["name"] for call in calls] != [step.name for step in method.steps]:
            raise UsageError(f"{path} has other calls than {contents.file}: is it from another export?")
        # A call that was not timed has null.
        times = [call["seconds"] and float(call["seconds"]) for call in calls]
    except (LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} as the JSON of `ptekit profile`: {error}") from error
    steps = [replace(step, seconds=seconds) for step, seconds in zip(method.steps, times, strict=True)]
    return replace(method, steps=steps)


def _table_lines(title: str, table: Sequence[Share], run_seconds: float | None, rows: int) -> list[str]:
    """Returns the lines of one table, or none if it would say nothing. Times need `run_seconds`."""
    if [share.name for share in table] in ([], [shares.UNKNOWN]):
        return []
    time_headings = f"{'time':>10}{'share':>7}" if run_seconds else ""
    shown = table[:rows] if rows else table
    lines = ["", f"{time_headings}{_COUNT_HEADINGS}  by {title}"]
    lines += [_row(share, run_seconds) for share in shown]
    if hidden := len(table) - len(shown):
        lines.append(f"  and {hidden} more, which --rows 0 lists")
    return lines


def _row(share: Share, run_seconds: float | None) -> str:
    if not run_seconds:
        time = ""
    elif share.seconds:
        time = f"{readable_time(share.seconds):>10}{share.seconds / run_seconds:>7.1%}"
    else:
        time = f"{'':>10}{'':>7}"
    sizes = f"{readable_size(share.moved_bytes):>14}{readable_size(share.weight_bytes):>16}"
    return f"{time}{share.calls:>7}{sizes}{readable_count(share.operations):>12}  {share.name}"
