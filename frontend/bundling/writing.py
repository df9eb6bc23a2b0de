"""Writes a bundle, whole or not at all."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.running import NativeParts
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.frontend.bundling import native
from ptekit.frontend.bundling.trials import Trial
from ptekit.frontend.files import require_free
from ptekit.frontend.signals import cleaning_up_first

# The key of the CPU's native parts, beside those that have a delegate's id as their key.
_CPU = "cpu"


def write_bundle(trials: Sequence[Trial], folder: Path) -> int:
    """Writes a bundle into a new or empty folder, and returns its size in bytes."""
    require_free(folder)
    native.require_compiler()
    if not trials:
        raise UsageError("there is nothing to check")
    parts = {name: native.parts_for(name, trial.program) for trial in trials for name in trial.delegate_ids}
    if any(_needs_cpu_parts(trial, parts) for trial in trials):
        parts[_CPU] = native.cpu_parts()
    files = _files_by_name(trials)
    try:
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with (
            cleaning_up_first(),
            ScratchFolder(folder.resolve().parent) as scratch,
        ):
            draft = scratch / "bundle"
            _fill(draft, trials, parts, files)
            size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
            # The folder itself stays, since it may be the working directory.
            folder.mkdir(exist_ok=True)
            for path in sorted(draft.iterdir(), reverse=True):
                shutil.move(path, folder / path.name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}") from error
    return size


def _needs_cpu_parts(trial: Trial, parts: Mapping[str, NativeParts]) -> bool:
    return trial.has_cpu_calls or any(parts[name].needs_cpu_libraries for name in trial.delegate_ids)


def _files_by_name(trials: Sequence[Trial]) -> dict[str, Path]:
    """Returns the files to copy, by their names in the bundle. Two different files cannot share a name."""
    files: dict[str, Path] = {}
    for trial in trials:
        for path in filter(None, (trial.program, trial.data, trial.samples)):
            earlier = files.setdefault(_as_text(path.name), path)
            if not earlier.samefile(path):
                raise UsageError(f"{earlier} and {path} have one name: rename one, or make two bundles")
    return files


def _fill(
    folder: Path, trials: Sequence[Trial], parts: Mapping[str, NativeParts], files: Mapping[str, Path]
) -> None:
    for name in ("lib", "programs"):
        (folder / name).mkdir(parents=True)
    announce("building the runner")
    native.build_runner(folder)
    libraries = {name: native.add_parts(parts[name], name, folder) for name in parts}
    announce("copying the programs")
    for name, path in files.items():
        shutil.copyfile(path, folder / "programs" / name)
    distinct_trials = {trial.name: trial for trial in trials}.values()
    plan = "".join(f"{_plan_line(trial, parts, libraries)}\n" for trial in distinct_trials)
    (folder / "plan.txt").write_bytes(os.fsencode(plan))


def _plan_line(
    trial: Trial, parts: Mapping[str, NativeParts], libraries_by_part: Mapping[str, Sequence[str]]
) -> str:
    """Returns a trial's line of `plan.txt`, which `read_plan` in `runner/check.cpp` reads."""
    needed_parts = sorted(trial.delegate_ids)
    if _needs_cpu_parts(trial, parts):
        needed_parts.insert(0, _CPU)
    libraries = [library for name in needed_parts for library in libraries_by_part[name]]
    texts = [
        trial.name,
        trial.problem,
        f"programs/{trial.program.name}",
        f"programs/{trial.data.name}" if trial.data else "",
        trial.method,
        f"programs/{trial.samples.name}",
        trial.sampled_method,
    ]
    fields = [*map(_quoted, texts), repr(trial.tolerance)]
    for items in (libraries, trial.call_methods):
        fields += [str(len(items)), *map(_quoted, items)]
    fields.append(str(int(trial.can_rewind)))
    fields += [_quoted(trial.replay.name), str(trial.replay.warm_up_calls), str(trial.replay.passes)]
    return " ".join(fields)


def _as_text(name: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, since the runner puts the name into JSON."""
    return os.fsdecode(os.fsencode(name).decode(errors="backslashreplace").encode())


def _quoted(text: str) -> str:
    """Quotes text in the way that `std::quoted` reads it."""
    escaped = _as_text(text).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
