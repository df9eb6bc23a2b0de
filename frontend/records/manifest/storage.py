"""Where a manifest is stored: in a constant method of the program, and in a file beside it.

The two differ in one entry. A program cannot hold its own size and digest, so those are null inside it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.pte.files import PteFile, constant_results
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.frontend.json_text import json_text
from ptekit.frontend.records.manifest.layout import FORMAT, VERSION, FileEntry

METHOD = "get_manifest"
SUFFIX = ".manifest.json"
# The key of the program itself among a manifest's files.
PROGRAM = ".pte"
_MAX_BYTES = 1 << 26


def manifest_text(manifest: Mapping[str, Any]) -> str:
    """Returns a manifest as JSON in ASCII, which passes unchanged through any binding's strings."""
    return json_text(manifest) + "\n"


def with_program(manifest: Mapping[str, Any], size: int, sha256: str) -> dict[str, Any]:
    """Adds the one entry that the manifest inside a program lacks."""
    return {**manifest, "files": {**manifest["files"], PROGRAM: asdict(FileEntry(size, sha256))}}


def manifest_of(file: PteFile) -> dict[str, Any] | None:
    """Returns a program's manifest as it belongs beside it, or None. This reads the whole file."""
    results = constant_results(file).get(METHOD)
    # Another exporter's program may have a method of this name.
    if not (results and isinstance(results[0], str) and f'"{FORMAT}"' in results[0]):
        return None
    try:
        manifest = json.loads(results[0])
        if manifest["version"] > VERSION:
            raise UsageError(f"the program's manifest has version {manifest['version']}: upgrade ptekit")
        for entry in manifest["files"].values():
            FileEntry(entry["bytes"], entry["sha256"])
        return with_program(manifest, file.size, file.sha256())
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Damaged("the program is damaged: its manifest cannot be read") from None


def holds_manifest(path: Path) -> bool:
    """Says whether a file is one of ptekit's manifests, or was before it was cut short."""
    return path.is_file() and f'"{FORMAT}"'.encode() in read_manifest_file(path)


def read_manifest_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
