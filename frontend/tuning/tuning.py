"""The three ways to tune: all at once, writing candidates, and reading their times."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.running import Runtime, Work
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.tuning import Problem
from ptekit.exir_ext.wording import counted
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.records.candidates import Entry, read_manifest, write_manifest
from ptekit.frontend.tuning.candidates import write_candidates
from ptekit.frontend.tuning.outcome import Outcome
from ptekit.frontend.tuning.racing import check, race
from ptekit.frontend.tuning.times import read_times

Problems = Sequence[tuple[Problem, int]]
_SIMULATOR_SECONDS = 2


def runtime_to_time(backend: str) -> Runtime:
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


def tune_here(problems: Problems, backend: str, options: Mapping[str, Any], budget: float) -> Outcome:
    with ScratchFolder() as scratch:
        entries = write_candidates(problems, backend, options, scratch)
        return _race_all(entries, len(problems), backend, scratch, budget)


def export_candidates(
    problems: Problems, backend: str, options: Mapping[str, Any], folder: Path
) -> list[str]:
    """Each is checked against eager on whatever runs it here. Returns warnings of those left out."""
    entries, warnings, unchecked = [], [], 0
    with Runner([load_backend(backend).delegate_id]) as runner:
        for number, entry in enumerate(write_candidates(problems, backend, options, folder), start=1):
            work, faults = Work(0, entry.operations // 2 * len(entry.programs)), {}
            if runner.is_simulated and runner.seconds_for(work) > _SIMULATOR_SECONDS:
                unchecked += 1
            else:
                with announce.listening(None):
                    faults = check(
                        entry, folder, lambda candidate, inputs: runner.run(*candidate, [inputs])[0]
                    )
            announce(f"wrote problem {number} of {len(problems)}")
            for form, text in faults.items():
                if "#" not in entry.programs[form]:
                    (folder / entry.programs[form]).unlink()
                warnings.append(f"{form} fails for {entry.key}: {text}")
            entries.append(
                replace(
                    entry,
                    programs={form: name for form, name in entry.programs.items() if form not in faults},
                )
            )
    write_manifest(folder, backend, entries)
    if unchecked:
        warnings.append(
            f"the simulator is too slow to check {counted(unchecked, 'problem')}: a bundle does on the GPU"
        )
    return warnings


def tune_from(folder: Path, times: Path | None, budget: float) -> Outcome:
    backend, entries = read_manifest(folder)
    if times:
        return Outcome(backend, *read_times(times, entries, folder), len(entries))
    return _race_all(entries, len(entries), backend, folder, budget)


def _race_all(entries: Iterable[Entry], count: int, backend: str, folder: Path, budget: float) -> Outcome:
    """The most work comes first, so a short budget goes where it counts."""
    runtime, races = runtime_to_time(backend), []
    deadline = time.monotonic() + budget
    with RuntimeProcess([runtime]) as process:
        for number, entry in enumerate(entries, start=1):
            announce(
                f"problem {number} of {count}, {max(deadline - time.monotonic(), 0):.0f} s left: {entry.key}"
            )
            races.append(race(entry, folder, process, deadline))
            if time.monotonic() > deadline:
                break
    return Outcome(backend, runtime.description, races, count)
