"""The result of tuning, as a table in JSON and as a summary in text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.formatting import counted, readable_time
from ptekit.exir_ext.timing import MIN_RUNS, ratio
from ptekit.exir_ext.tuning import BY_RULE, FORMAT
from ptekit.frontend.tuning.benchmarking import Measurements, best_variant


@dataclass(frozen=True)
class TuningResult:
    """The measurements of a model's problems on one device."""

    backend: str
    measured_on: str
    measured: Sequence[Measurements]
    # The number of problems in the model, including any that never ran.
    problem_count: int

    def as_dict(self) -> dict[str, Any]:
        """Returns the tuning table."""
        problems = {
            measurements.entry.key: _table_entry(measurements, variant)
            for measurements, variant in self._choices()
        }
        return {
            "format": FORMAT,
            "backend": self.backend,
            "measured_on": self.measured_on,
            "problems": problems,
            "undecided": self.problem_count - len(problems),
        }

    def text(self) -> str:
        choices = self._choices()
        changes = []
        seconds_before = 0.0
        seconds_after = 0.0
        for measurements, variant in choices:
            baseline = measurements.seconds.get(BY_RULE)
            if not baseline:
                continue
            entry = measurements.entry
            time_ratio, _ = ratio(measurements.seconds[variant], baseline)
            baseline_seconds = statistics.median(baseline) * entry.calls
            seconds_before += baseline_seconds
            seconds_after += baseline_seconds * time_ratio
            if variant != BY_RULE:
                changes.append(f"  {time_ratio:.2f}  {entry.calls:>3} x {entry.key}: {variant}")

        changed_count = sum(variant != BY_RULE for _, variant in choices)
        lines = [
            f"timed {len(choices)} of {counted(self.problem_count, 'problem')} on {self.measured_on}; "
            f"{changed_count} get another variant"
        ]
        if seconds_before:
            lines.append(
                f"alone, those calls take {readable_time(seconds_after)} "
                f"in place of {readable_time(seconds_before)}"
            )
        lines += changes
        for measurements in self.measured:
            for variant, fault in measurements.faults.items():
                lines.append(f"warning: {variant} fails for {measurements.entry.key}: {fault}")
        if undecided := self.problem_count - len(choices):
            lines.append(
                f"warning: {undecided} had too few runs, and are left to the rules. "
                "Allow more, as with --budget"
            )
        return "\n".join(lines)

    def _choices(self) -> list[tuple[Measurements, str]]:
        """Returns the problems whose measurements decide on a variant, each with that variant."""
        choices = []
        for measurements in filter(_has_enough_runs, self.measured):
            if variant := best_variant(measurements):
                choices.append((measurements, variant))
        return choices


def _table_entry(measurements: Measurements, chosen: str) -> dict[str, Any]:
    medians = {
        variant: round(statistics.median(times), 7)
        for variant, times in measurements.seconds.items()
        if times
    }
    entry = {
        "form": chosen,
        "calls": measurements.entry.calls,
        "seconds": medians,
        "turns": len(measurements.seconds[chosen]),
    }
    if measurements.faults:
        entry["faults"] = measurements.faults
    return entry


def _has_enough_runs(measurements: Measurements) -> bool:
    baseline = measurements.seconds.get(BY_RULE, [])
    if len(baseline) >= MIN_RUNS or measurements.faults:
        return True
    # Fewer runs will do if every run of every other variant was slower than all of the default's.
    others = [times for variant, times in measurements.seconds.items() if variant != BY_RULE and times]
    return bool(baseline) and all(min(times) > max(baseline) for times in others)
