"""The manifest of a folder of tuning candidates, which `tune` writes and `tune` and `bundle` read."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.files import data_path, write_atomically

MANIFEST = "candidates.json"
_FORMAT = "ptekit-candidates-1"


@dataclass(frozen=True)
class Entry:
    """One problem in a folder of candidates."""

    key: str
    # How often the model makes the call, and the arithmetic of each.
    calls: int
    operations: int
    tolerance: float
    # The names of files. That of a program may be followed by `#` and a method.
    samples: str
    programs: dict[str, str]

    def candidate(self, form: str, folder: Path) -> "Candidate":
        file, _, method = self.programs[form].partition("#")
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
    """The backend's name, and the problems."""
    try:
        contents = json.loads((folder / MANIFEST).read_bytes())
        if contents["format"] != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}")
        entries = [
            Entry(
                str(each["key"]),
                int(each["calls"]),
                int(each["operations"]),
                float(each["tolerance"]),
                Path(each["samples"]).name,
                {str(form): Path(name).name for form, name in each["programs"].items()},
            )
            for each in contents["problems"]
        ]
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
