"""The three modes of tuning: timing here, writing candidates for another device, and reading their times."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.running import Runtime, Work
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.tuning import Problem
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.records.candidates import Candidate, Entry, read_manifest, write_manifest
from ptekit.frontend.tuning.benchmarking import benchmark, find_faults
from ptekit.frontend.tuning.candidates import write_candidates
from ptekit.frontend.tuning.result import TuningResult
from ptekit.frontend.tuning.times import read_times

# Each problem, with the number of calls in the model that have it.
Problems = Sequence[tuple[Problem, int]]
# A problem's candidates are left unchecked if a simulator would take longer than this over them.
_SIMULATOR_SECONDS = 2


def runtime_to_time(backend: str) -> Runtime:
    """Returns the backend's runtime, or raises a UsageError if times measured here would mean nothing."""
    runtime = load_backend(backend).find_runtime()
    if runtime and runtime.seconds_for:
        raise UsageError(
            f"there is no GPU for {backend} here, and a simulator's times mean nothing: "
            "use --write-candidates, and take those to a GPU with `ptekit bundle`"
        )
    if not runtime:
        raise UsageError(
            f"there is no real runtime for {backend} here, and an interpreter's times mean nothing: "
            f"set PTEKIT_{backend.upper()}_RUNTIME, or use --write-candidates and time those on the device"
        )
    return runtime


def tune_here(problems: Problems, backend: str, options: Mapping[str, Any], budget: float) -> TuningResult:
    """Writes and times the candidates on this machine, for about `budget` seconds at most."""
    with ScratchFolder() as scratch:
        entries = write_candidates(problems, backend, options, scratch)
        return _benchmark_all(entries, len(problems), backend, scratch, budget)


def export_candidates(
    problems: Problems, backend: str, options: Mapping[str, Any], folder: Path
) -> list[str]:
    """Writes the candidates and their manifest, and returns warnings for the user.

    Each candidate is checked against eager on whatever can run it here, and is left out if it is wrong.
    """
    entries = []
    warnings = []
    unchecked_count = 0
    with Runner([load_backend(backend).delegate_id]) as runner:

        def run(candidate: Candidate, inputs: Sequence[Any]) -> list[Any]:
            return runner.run(candidate.program, candidate.data, candidate.method, [inputs])[0]

        for number, entry in enumerate(write_candidates(problems, backend, options, folder), start=1):
            work = Work(elements=0, multiplications=entry.operations // 2 * len(entry.programs))
            faults = {}
            if runner.is_simulated and runner.seconds_for(work) > _SIMULATOR_SECONDS:
                unchecked_count += 1
            else:
                with announce.listening(None):
                    faults = find_faults(entry, folder, run)
            announce(f"wrote problem {number} of {len(problems)}")
            warnings += [f"{variant} fails for {entry.key}: {fault}" for variant, fault in faults.items()]
            entries.append(_remove_variants(entry, faults, folder))
    write_manifest(folder, backend, entries)
    if unchecked_count:
        warnings.append(
            f"the simulator is too slow to check {counted(unchecked_count, 'problem')}: "
            "a bundle does on the GPU"
        )
    return warnings


def _remove_variants(entry: Entry, variants: Iterable[str], folder: Path) -> Entry:
    """Returns the entry without these variants, and deletes each file that holds only one of them."""
    programs = dict(entry.programs)
    for variant in variants:
        name = programs.pop(variant)
        if "#" not in name:
            (folder / name).unlink()
    return replace(entry, programs=programs)


def tune_from(folder: Path, times: Path | None, budget: float) -> TuningResult:
    """Tunes from a folder of candidates, by the `times` of another device or else by timing them here."""
    backend, entries = read_manifest(folder)
    if times:
        device, measured = read_times(times, entries, folder)
        return TuningResult(backend, device, measured, len(entries))
    return _benchmark_all(entries, len(entries), backend, folder, budget)


def _benchmark_all(
    entries: Iterable[Entry], count: int, backend: str, folder: Path, budget: float
) -> TuningResult:
    """Times problems until the budget is spent. Those with the most work come first, so they get it."""
    runtime = runtime_to_time(backend)
    measured = []
    deadline = time.monotonic() + budget
    with RuntimeProcess([runtime]) as process:
        for number, entry in enumerate(entries, start=1):
            seconds_left = max(deadline - time.monotonic(), 0)
            announce(f"problem {number} of {count}, {seconds_left:.0f} s left: {entry.key}")
            measured.append(benchmark(entry, folder, process, deadline))
            if time.monotonic() > deadline:
                break
    return TuningResult(backend, runtime.description, measured, count)
