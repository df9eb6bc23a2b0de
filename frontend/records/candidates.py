"""The manifest of a folder of tuning candidates, which `tune` writes and `tune` and `bundle` read."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.files import data_path, write_atomically

MANIFEST = "candidates.json"
_FORMAT = "ptekit-candidates-1"


@dataclass(frozen=True)
class Entry:
    """One tuning problem in a folder of candidates."""

    key: str
    # How many times the model makes the call, and the number of arithmetic operations in one call.
    calls: int
    operations: int
    tolerance: float
    # The name of the samples file.
    samples: str
    # The file name of each variant's program, which may be followed by `#` and a method.
    programs: dict[str, str]

    def candidate(self, variant: str, folder: Path) -> "Candidate":
        file, _, method = self.programs[variant].partition("#")
        data = data_path(folder / file)
        return Candidate(folder / file, data if data.exists() else None, method or "forward")


class Candidate(NamedTuple):
    program: Path
    data: Path | None
    method: str


def write_manifest(folder: Path, backend: str, entries: Sequence[Entry]) -> None:
    contents = {"format": _FORMAT, "backend": backend, "problems": list(map(asdict, entries))}
    write_atomically(folder / MANIFEST, json.dumps(contents, indent=1).encode())


def read_manifest(folder: Path) -> tuple[str, list[Entry]]:
    """Returns the backend's name, and the tuning problems."""
    try:
        contents = json.loads((folder / MANIFEST).read_bytes())
        if contents["format"] != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}")
        entries = [_parse_entry(problem) for problem in contents["problems"]]
        return str(contents["backend"]), entries
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        OSError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(
            f"cannot read {folder / MANIFEST}, which --write-candidates writes: {error}"
        ) from error


def _parse_entry(problem: Any) -> Entry:
    """Keeps only the last part of each path, so that an entry names no file outside its folder."""
    return Entry(
        key=str(problem["key"]),
        calls=int(problem["calls"]),
        operations=int(problem["operations"]),
        tolerance=float(problem["tolerance"]),
        samples=Path(problem["samples"]).name,
        programs={str(variant): Path(name).name for variant, name in problem["programs"].items()},
    )
