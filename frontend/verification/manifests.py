"""Checks that a program, its manifest and the files that the manifest lists are from one export."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.files import data_path
from ptekit.frontend.records.manifest import storage


def manifest_mismatch(program: Path, data: str | os.PathLike[str] | None, unchecked: list[str]) -> str | None:
    """Describes the first file that does not match, if any. It adds the missing ones to `unchecked`.

    `data` is the program's `.ptd` file, if that is not beside it.
    """
    manifest = storage.manifest_of(PteFile.open(program))
    beside = data_path(program, storage.SUFFIX)
    if manifest is None:
        is_stale = storage.holds_manifest(beside)
        return f"{beside} is from another export: {program} has no manifest" if is_stale else None

    for suffix, entry in manifest["files"].items():
        if suffix == storage.PROGRAM:
            continue
        path = Path(data) if data and suffix == ".ptd" else data_path(program, suffix)
        if not path.is_file():
            unchecked.append(f"the digest of {path}, which the manifest lists: there is no such file")
        elif _sha256(path) != entry["sha256"]:
            return (
                f"{path} does not match the manifest of {program}: it has changed, or is from another export"
            )

    if not beside.is_file():
        unchecked.append(f"the digest of {program}, since there is no {beside}")
        return None
    if difference := _difference(beside, manifest):
        return (
            f"{beside} does not match {program}: {difference}. One has changed, or is from another export. "
            "`ptekit manifest` prints the program's own"
        )
    return None


def _difference(path: Path, expected: dict[str, Any]) -> str | None:
    """Compares the manifest's data, so that an app may reformat the file, or add keys of its own."""
    try:
        actual = json.loads(storage.read_manifest_file(path))
    except (RecursionError, ValueError):
        return "it is not JSON"
    if not isinstance(actual, dict):
        return "it is no manifest"
    keys = [key for key in expected if key not in actual or actual[key] != expected[key]]
    return f"they differ in {', '.join(keys)}" if keys else None


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
