"""Checks a problem's candidates against eager, and times them in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import RuntimeFailure, RuntimeProcess
from ptekit.exir_ext.running import RuntimeRequest
from ptekit.exir_ext.timing import is_settled, ratio
from ptekit.exir_ext.tuning import BY_RULE
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.records.candidates import Candidate, Entry
from ptekit.frontend.records.samples import read_samples

# Less than this is not worth another form.
LEAST_GAIN = 0.03
_MOST_TURNS = 24
# Far beyond the spread of single runs.
_HOPELESS = 1.6


@dataclass
class Race:
    entry: Entry
    # By form. Those at one position ran in the same turn.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


def check(entry: Entry, folder: Path, run: Callable[[Candidate, Sequence[Any]], list[Any]]) -> dict[str, str]:
    """What is wrong with each form that fails."""
    inputs, expected = _sample(entry, folder)
    faults = {}
    for form in entry.programs:
        try:
            outputs = run(entry.candidate(form, folder), inputs)
        except RuntimeFailure as failure:
            faults[form] = " ".join(str(failure).split())
            continue
        differences = map(Tolerance(entry.tolerance, 0).compare, outputs, expected)
        if fault := next((each.fault for each in differences if each.fault), None):
            faults[form] = f"its result {fault}"
    return faults


def race(entry: Entry, folder: Path, process: RuntimeProcess, deadline: float) -> Race:
    """A form leaves once it is clearly slower than the best. The rule's stays, as the yardstick."""

    def run(candidate: Candidate, inputs: Sequence[Any], *, is_checked: bool = False) -> Any:
        keeps = not is_checked or candidate != entry.candidate(next(iter(entry.programs)), folder)
        calls = [(candidate.method, inputs)]
        return process.ask(
            RuntimeRequest(
                candidate.program,
                candidate.data,
                calls,
                stays=True,
                keeps_others=keeps,
                returns_outputs=is_checked,
            )
        )[0]

    # This first run of each compiles its shaders too.
    result = Race(entry, faults=check(entry, folder, lambda *call: run(*call, is_checked=True).outputs))
    inputs, _ = _sample(entry, folder)
    running = [form for form in entry.programs if form not in result.faults]
    for form in running if result.faults else ():
        # A crash has unloaded them.
        run(entry.candidate(form, folder), inputs)
    times = result.seconds = {form: [] for form in running}
    for turn in range(_MOST_TURNS if running else 0):
        for form in running[:: -1 if turn % 2 else 1]:
            times[form].append(run(entry.candidate(form, folder), inputs).seconds)
        best = min(running, key=lambda form: statistics.median(times[form]))
        undecided = [
            form for form in running if form != best and not _is_decided(times[form], times[best], form)
        ]
        if not undecided or time.monotonic() > deadline:
            break
        running = [form for form in running if form in (BY_RULE, best, *undecided)]
    return result


def _is_decided(times: list[float], best: list[float], form: str) -> bool:
    """The rule's form is replaced only on evidence that has a spread."""
    is_hopeless = len(times) >= 2 and form != BY_RULE and min(times) > _HOPELESS * max(best)
    return is_hopeless or is_settled(times, best, LEAST_GAIN)


def winner(result: Race) -> str | None:
    """None if the times decide nothing."""
    times = {form: each for form, each in result.seconds.items() if each}
    if BY_RULE not in times:
        return (
            min(times, key=lambda form: min(times[form]), default=None) if BY_RULE in result.faults else None
        )
    ratios = {form: ratio(each, times[BY_RULE])[0] for form, each in times.items()}
    clear = [
        form for form in times if ratios[form] < 1 - LEAST_GAIN and is_settled(times[form], times[BY_RULE], 0)
    ]
    return min(clear, key=ratios.__getitem__, default=BY_RULE)


def _sample(entry: Entry, folder: Path) -> tuple[list[Any], list[Any]]:
    if not (pairs := read_samples(folder / entry.samples).get("forward")):
        raise UsageError(f"{folder / entry.samples} has no sample")
    return pairs[0]
