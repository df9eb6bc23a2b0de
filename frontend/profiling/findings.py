"""A profile, and a comparison of two, as text and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wording import counted, readable_count, readable_size, readable_time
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
_HEADS = f"{'calls':>7}{'moved (est.)':>14}{'weights (est.)':>16}{'ops (est.)':>12}"
_NO_CALLS = "{} timed none of its calls, as only a build with ET_EVENT_TRACER_ENABLED does"


@dataclass(frozen=True)
class Profile:
    file: str
    size_bytes: int
    # Its steps have times where calls were timed.
    method: Method
    # None if every figure is an estimate.
    measured_on: str | None = None
    load_seconds: float | None = None
    first_seconds: float | None = None
    run_seconds: Sequence[float] = ()
    other_seconds: dict[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def estimated(cls, found: Contents, method: str | None) -> Self:
        return cls(
            found.file, found.size_bytes + sum(found.external_data.files.values()), found.method(method)
        )

    def with_trace(self, trace: Trace, measured_on: str) -> Self:
        return replace(
            self,
            method=replace(self.method, steps=trace.steps),
            measured_on=measured_on,
            load_seconds=trace.load_seconds,
            run_seconds=trace.run_seconds,
            other_seconds=trace.other_seconds,
            notes=[_NO_CALLS.format(name) for name in trace.opaque],
        )

    @property
    def total(self) -> Share:
        return Share.of("all", self.method.steps)

    def figures(self) -> dict[str, str]:
        total, times = self.total, self.run_seconds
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
        basis = (
            f"measured on {self.measured_on}"
            if self.measured_on
            else "estimated from shapes, and not measured"
        )
        lines = [f"{self.file}, method {self.method.name}: {basis}"]
        lines += [f"{label:<19}{text}" for label, text in self.figures().items()]
        lines += [f"  {readable_time(seconds):>10}  {name}" for name, seconds in self.other_seconds.items()]
        whole = statistics.median(self.run_seconds) if self.total.seconds is not None else None
        for title, table in _TABLES.items():
            if (found := table(self.method.steps)) and [each.name for each in found] != [shares.UNKNOWN]:
                time = f"{'time':>10}{'share':>7}" if whole else ""
                lines += [
                    "",
                    f"{time}{_HEADS}  by {title}",
                ]
                lines += [_row(each, whole) for each in found[: rows or None]]
                lines += [
                    f"  and {rest} more, which --rows 0 lists"
                    for rest in [len(found) - rows]
                    if rows and rest > 0
                ]
        bounded = ["estimates are for the largest shapes"] * any(
            each.is_dynamic for each in self.method.inputs
        )
        return "\n".join([*lines, *(f"note: {text}" for text in (*self.notes, *bounded))])

    def as_dict(self) -> dict[str, Any]:
        tables = {
            f"by_{title}": list(map(asdict, table(self.method.steps)))
            for title, table in _TABLES.items()
            if title != "call"
        }
        own = {name: value for name, value in vars(self).items() if name != "method"}
        steps = list(map(asdict, self.method.steps))
        totals = {"allocated_bytes": self.method.allocated_bytes, "total": asdict(self.total)}
        return {**own, "method": self.method.name, **totals, "calls": steps, **tables}


@dataclass(frozen=True)
class Comparison:
    profiles: list[Profile]
    # For each output of the second: how far it is from the first's, over the largest value, or what is wrong.
    differences: list[float | str] | None = None
    ran_on: str | None = None
    # The second's time over the first's, and how far off that may be, as a share of it.
    time_ratio: float | None = None
    doubt: float = math.inf

    def text(self) -> str:
        columns = [{"": each.file, **each.figures()} for each in self.profiles]
        width = max(map(len, columns[0].values())) + 3
        lines = [f"{label:<19}{text:<{width}}{columns[1][label]}" for label, text in columns[0].items()]
        first, second = self.profiles
        lines.append(f"\nthe second has {second.size_bytes / first.size_bytes:.3f} of the first's size")
        if self.time_ratio is None:
            lines.append("nothing was timed")
        else:
            margin = (
                f"give or take {self.doubt:.0%}" if math.isfinite(self.doubt) else "in too few runs to tell"
            )
            verdict = (
                ": no clear difference" if abs(math.log(self.time_ratio)) <= self.doubt < math.inf else ""
            )
            lines.append(f"it takes {self.time_ratio:.2f} of its time, {margin}{verdict}")
        for at, each in enumerate(self.differences or ()):
            lines.append(
                f"its output {at} "
                + (each if isinstance(each, str) else f"is within {each:.0e} of the first's")
            )
        lines += [f"note: {text}" for each in self.profiles for text in each.notes]
        return "\n".join(lines + ([f"ran on {self.ran_on}"] if self.ran_on else []))

    def as_dict(self) -> dict[str, Any]:
        doubt = self.doubt if math.isfinite(self.doubt) else None
        return {**vars(self), "profiles": [each.as_dict() for each in self.profiles], "doubt": doubt}


def timed_method(found: Contents, path: Path) -> Method:
    """From an ETDump, or from what `ptekit profile --json` printed."""
    if path.suffix.lower() != ".json":
        return replace(found.method(), steps=read_trace(path, found.method()).steps)
    try:
        data = json.loads(path.read_bytes())
        method, calls = found.method(data["method"]), data["calls"]
        if [call["name"] for call in calls] != [step.name for step in method.steps]:
            raise UsageError(f"{path} has other calls than {found.file}: is it from another export?")
        times = [call["seconds"] and float(call["seconds"]) for call in calls]
    except (LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} as the JSON of `ptekit profile`: {error}") from error
    return replace(
        method, steps=[replace(step, seconds=each) for step, each in zip(method.steps, times, strict=True)]
    )


def _row(share: Share, whole: float | None) -> str:
    time = (
        f"{readable_time(share.seconds):>10}{share.seconds / whole:>7.1%}"
        if whole and share.seconds
        else " " * 17
    )
    sizes = f"{readable_size(share.moved_bytes):>14}{readable_size(share.weight_bytes):>16}"
    return (
        f"{time if whole else ''}{share.calls:>7}{sizes}{readable_count(share.operations):>12}  {share.name}"
    )
