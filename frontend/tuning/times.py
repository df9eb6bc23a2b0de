"""Reads the candidates' times as another device measured them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.execution.etdump import read_trace
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.candidates import Entry
from ptekit.frontend.tuning.racing import Race

_OF_A_BUNDLE = "ptekit-check-1"


def read_times(path: Path, entries: Sequence[Entry], folder: Path) -> tuple[str, list[Race]]:
    """And the device's name. From a bundle's JSON, JSON with the seconds by file, or a folder of ETDumps."""
    names = {name for entry in entries for name in entry.programs.values()}
    device, times = (None, _from_dumps(path, names, folder)) if path.is_dir() else _from_json(path)
    if unknown := sorted(times.keys() - names):
        raise UsageError(f"{path} has times for {unknown[0]}, which is no candidate in {folder}")
    if not times:
        raise UsageError(f"{path} has no time for any candidate in {folder}")
    return device or f"the device that wrote {path.name}", [
        Race(
            entry,
            {form: own for form, name in entry.programs.items() if (own := times.get(name))},
            {
                form: "the device marked it as wrong"
                for form, name in entry.programs.items()
                if times.get(name, []) is None
            },
        )
        for entry in entries
    ]


def _from_dumps(path: Path, names: set[str], folder: Path) -> dict[str, list[float] | None]:
    dumps = {name: (path / name).with_suffix(".etdump") for name in sorted(names) if "#" not in name}
    return {
        name: read_trace(dump, inspect(folder / name).method()).run_seconds
        for name, dump in dumps.items()
        if dump.exists()
    }


def _from_json(path: Path) -> tuple[str | None, dict[str, list[float] | None]]:
    try:
        times = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    device = None
    if isinstance(times, dict) and times.get("format") == _OF_A_BUNDLE:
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


def _from_bundle(path: Path, results: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if results.get("simulated"):
        raise UsageError(f"{path} comes from the simulator, which has no times")
    try:
        return str(results["device"] or f"the device that wrote {path.name}"), {
            str(each["name"]): each["calls"][0]["seconds"] if each["passed"] else None
            for each in results["programs"]
            if each["is_candidate"]
        }
    except (LookupError, TypeError):
        raise UsageError(f"{path} is damaged: it is not as a bundle's `check --json` prints it") from None
