"""Reads the candidates' times as another device measured them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.execution.etdump import read_trace
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.candidates import Entry
from ptekit.frontend.tuning.benchmarking import Measurements

# The format of what a bundle's `check --json` prints.
_BUNDLE_FORMAT = "ptekit-check-1"
# The seconds of each run by a candidate's name, or None for a candidate that the device found to be wrong.
_Times: TypeAlias = dict[str, list[float] | None]


def read_times(path: Path, entries: Sequence[Entry], folder: Path) -> tuple[str, list[Measurements]]:
    """Returns the device's name, and the measurements of each problem in the candidates' `folder`.

    `path` is a bundle's JSON, a JSON object with the seconds by candidate, or a folder of ETDumps.
    """
    names = {name for entry in entries for name in entry.programs.values()}
    if path.is_dir():
        device = None
        times = _from_etdumps(path, names, folder)
    else:
        device, times = _from_json(path)
    if unknown := sorted(times.keys() - names):
        raise UsageError(f"{path} has times for {unknown[0]}, which is no candidate in {folder}")
    if not times:
        raise UsageError(f"{path} has no time for any candidate in {folder}")
    return device or f"the device that wrote {path.name}", [_measurements(entry, times) for entry in entries]


def _measurements(entry: Entry, times: _Times) -> Measurements:
    measurements = Measurements(entry)
    for variant, name in entry.programs.items():
        seconds = times.get(name, [])
        if seconds is None:
            measurements.faults[variant] = "the device marked it as wrong"
        elif seconds:
            measurements.seconds[variant] = seconds
    return measurements


def _from_etdumps(path: Path, names: set[str], folder: Path) -> _Times:
    times: _Times = {}
    for name in sorted(names):
        dump = (path / name).with_suffix(".etdump")
        # A candidate that is one method of a file has no ETDump of its own.
        if "#" not in name and dump.exists():
            times[name] = read_trace(dump, inspect(folder / name).method()).run_seconds
    return times


def _from_json(path: Path) -> tuple[str | None, _Times]:
    """Returns the device's name, if the file has it, and the times."""
    try:
        times = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    device = None
    if isinstance(times, dict) and times.get("format") == _BUNDLE_FORMAT:
        device, times = _from_bundle(path, times)
    wanted = f'{path} must have the seconds of each run by file, as in {{"000-rule.pte": [0.012, 0.011]}}'
    if not isinstance(times, dict):
        raise UsageError(wanted)
    for name, runs in times.items():
        if not isinstance(runs, list | None):
            raise UsageError(f"{wanted}, but {name!r} has no list")
        for run in runs or ():
            if type(run) not in (int, float) or not 0 < run < math.inf:
                raise UsageError(f"{wanted}, but a run of {name!r} is {json.dumps(run):.40}")
    return device, times


def _from_bundle(path: Path, results: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    if results.get("simulated"):
        raise UsageError(f"{path} comes from the simulator, which has no times")
    try:
        device = str(results["device"]) if results["device"] else None
        times = {
            str(program["name"]): program["calls"][0]["seconds"] if program["passed"] else None
            for program in results["programs"]
            if program["is_candidate"]
        }
    except (LookupError, TypeError):
        raise UsageError(f"{path} is damaged: it is not as a bundle's `check --json` prints it") from None
    return device, times
