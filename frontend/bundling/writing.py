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

_CPU = "cpu"


def write_bundle(trials: Sequence[Trial], folder: Path) -> int:
    """Returns its size in bytes."""
    require_free(folder)
    native.require_compiler()
    if not trials:
        raise UsageError("there is nothing to check")
    parts = {name: native.parts_for(name, trial.program) for trial in trials for name in trial.delegate_ids}
    parts |= {_CPU: native.cpu_parts()} if any(map(_needs_cpu_parts, trials)) else {}
    files = _by_name(trials)
    try:
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with (
            cleaning_up_first(),
            ScratchFolder(folder.resolve().parent) as scratch,
        ):
            _fill(draft := scratch / "bundle", trials, parts, files)
            size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
            # The folder itself stays, since it may be the working directory.
            folder.mkdir(exist_ok=True)
            for path in sorted(draft.iterdir(), reverse=True):
                shutil.move(path, folder / path.name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}") from error
    return size


def _needs_cpu_parts(trial: Trial) -> bool:
    """XNNPACK shares their threads."""
    return trial.has_cpu_calls or "XnnpackBackend" in trial.delegate_ids


def _by_name(trials: Sequence[Trial]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in filter(None, (path for each in trials for path in (each.program, each.data, each.samples))):
        if not files.setdefault(_as_text(path.name), path).samefile(path):
            raise UsageError(
                f"{files[_as_text(path.name)]} and {path} have one name: rename one, or make two bundles"
            )
    return files


def _fill(
    folder: Path, trials: Sequence[Trial], parts: Mapping[str, NativeParts], files: Mapping[str, Path]
) -> None:
    for name in ("lib", "programs"):
        (folder / name).mkdir(parents=True)
    announce("building the runner")
    native.build_runner(folder)
    libraries = {name: native.add_parts(own, name, folder) for name, own in parts.items()}
    announce("copying the programs")
    for name, path in files.items():
        shutil.copyfile(path, folder / "programs" / name)
    lines = []
    for trial in {each.name: each for each in trials}.values():
        needed = [*[_CPU] * _needs_cpu_parts(trial), *sorted(trial.delegate_ids)]
        program, data, samples = (
            f"programs/{path.name}" if path else "" for path in (trial.program, trial.data, trial.samples)
        )
        own = [library for name in needed for library in libraries[name]]
        words = (trial.name, trial.problem, program, data, trial.method, samples, trial.sampled_method)
        lines.append(
            " ".join([*map(_quoted, words), repr(trial.tolerance), str(len(own)), *map(_quoted, own)])
        )
    (folder / "plan.txt").write_bytes(os.fsencode("\n".join([*lines, ""])))


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8, but the runner puts it into JSON, which must be."""
    return os.fsdecode(os.fsencode(name).decode(errors="backslashreplace").encode())


def _quoted(text: str) -> str:
    """As `std::quoted` reads it."""
    return '"{}"'.format(_as_text(text).replace("\\", "\\\\").replace('"', '\\"'))
