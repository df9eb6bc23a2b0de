"""Checks a problem's candidates against eager, and times them in interleaved runs."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import RuntimeFailure, RuntimeProcess
from ptekit.exir_ext.running import CallResult, RuntimeRequest
from ptekit.exir_ext.timing import is_conclusive, ratio
from ptekit.exir_ext.tuning import BY_RULE
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.records.candidates import Candidate, Entry
from ptekit.frontend.records.samples import read_samples

# A variant replaces the default only if it saves at least this fraction of the time.
_MIN_GAIN = 0.03
_MAX_ROUNDS = 24
# A variant that is this many times slower is dropped at once. That is far beyond the spread of single runs.
_HOPELESS_SLOWDOWN = 1.6


@dataclass
class Measurements:
    """The times and the failures of one problem's variants."""

    entry: Entry
    # The seconds of each run, by variant. Runs at the same position in the lists were in the same round.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    # A description of what is wrong, for each variant that fails.
    faults: dict[str, str] = field(default_factory=dict)


def find_faults(
    entry: Entry, folder: Path, run: Callable[[Candidate, Sequence[Any]], list[Any]]
) -> dict[str, str]:
    """Runs each variant on the problem's sample, and returns what is wrong with each one that fails."""
    inputs, expected = _sample(entry, folder)
    tolerance = Tolerance(entry.tolerance, 0)
    faults = {}
    for variant in entry.programs:
        try:
            outputs = run(entry.candidate(variant, folder), inputs)
        except RuntimeFailure as failure:
            faults[variant] = " ".join(str(failure).split())
            continue
        for difference in map(tolerance.compare, outputs, expected):
            if difference.fault:
                faults[variant] = f"its result {difference.fault}"
                break
    return faults


def benchmark(entry: Entry, folder: Path, process: RuntimeProcess, deadline: float) -> Measurements:
    """Checks a problem's variants, and times the correct ones in rounds of one run each.

    A variant is dropped once it is clearly slower than the best. The default variant stays, as the baseline.
    """
    candidates = {variant: entry.candidate(variant, folder) for variant in entry.programs}

    def run(candidate: Candidate, inputs: Sequence[Any], *, is_check: bool = False) -> CallResult:
        # The first run of a problem unloads the programs of the problem before it.
        is_first_run = is_check and candidate == next(iter(candidates.values()))
        request = RuntimeRequest(
            candidate.program,
            candidate.data,
            [(candidate.method, inputs)],
            keeps_loaded=True,
            keeps_others=not is_first_run,
            returns_outputs=is_check,
        )
        return process.ask(request)[0]

    # This first run of each variant also compiles its shaders.
    faults = find_faults(
        entry, folder, lambda candidate, inputs: run(candidate, inputs, is_check=True).outputs
    )
    inputs, _ = _sample(entry, folder)
    remaining = [variant for variant in candidates if variant not in faults]
    if not remaining:
        return Measurements(entry, faults=faults)
    if faults:
        # A crash unloads every program, so these runs load the correct ones again.
        for variant in remaining:
            run(candidates[variant], inputs)

    times: dict[str, list[float]] = {variant: [] for variant in remaining}
    for round_number in range(_MAX_ROUNDS):
        # The order alternates, so that a drift in the machine's speed favours no variant.
        order = remaining if round_number % 2 == 0 else remaining[::-1]
        for variant in order:
            times[variant].append(run(candidates[variant], inputs).seconds)
        best = min(remaining, key=lambda variant: statistics.median(times[variant]))
        undecided = [
            variant
            for variant in remaining
            if variant != best and not _is_decided(variant, times[variant], times[best])
        ]
        if not undecided or time.monotonic() > deadline:
            break
        remaining = [variant for variant in remaining if variant in (BY_RULE, best, *undecided)]
    return Measurements(entry, times, faults)


def _is_decided(variant: str, times: list[float], best_times: list[float]) -> bool:
    """Says whether a variant has had enough runs to be ranked against the best one."""
    # The default variant is given up only after enough runs to estimate their spread.
    if variant != BY_RULE and len(times) >= 2 and min(times) > _HOPELESS_SLOWDOWN * max(best_times):
        return True
    return is_conclusive(times, best_times, _MIN_GAIN)


def best_variant(measurements: Measurements) -> str | None:
    """Returns the fastest variant that clearly beats the default, or else the default.

    If the default is wrong, the fastest other variant wins. The result is None if the times decide nothing.
    """
    times = {variant: seconds for variant, seconds in measurements.seconds.items() if seconds}
    if BY_RULE not in times:
        if BY_RULE not in measurements.faults:
            return None
        return min(times, key=lambda variant: min(times[variant]), default=None)
    baseline = times[BY_RULE]
    ratios = {variant: ratio(seconds, baseline)[0] for variant, seconds in times.items()}
    clearly_faster = [
        variant
        for variant, seconds in times.items()
        if ratios[variant] < 1 - _MIN_GAIN and is_conclusive(seconds, baseline, resolution=0)
    ]
    return min(clearly_faster, key=ratios.__getitem__, default=BY_RULE)


def _sample(entry: Entry, folder: Path) -> tuple[list[Any], list[Any]]:
    """Returns the inputs of a problem's sample, and eager's outputs."""
    if not (samples := read_samples(folder / entry.samples).get("forward")):
        raise UsageError(f"{folder / entry.samples} has no sample")
    return samples[0]
