"""Writes the directory of a new backend."""

import keyword
import re
import tempfile
from pathlib import Path
from string import Template

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.discovery import backend_names

_TEMPLATES = Path(__file__).with_name("templates")
# The file that each template becomes.
_FILES = {
    "build.tmpl": "BUILD.bazel",
    "init.tmpl": "__init__.py",
    "backend.tmpl": "backend.py",
    "test.tmpl": "tests/backend_test.py",
}
# Every backend has targets or folders with these names.
_RESERVED = ("all", "conformance", "files", "tests", "unit_tests")


def scaffold(name: str, backends: Path) -> list[Path]:
    """Writes a new backend into the folder of backends, and returns the paths of its files."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,19}", name) or keyword.iskeyword(name) or name in _RESERVED:
        raise UsageError(
            f"{name!r} cannot name a backend: use up to 20 lower-case letters, digits and underscores, "
            "starting with a letter, and no reserved word"
        )
    if not (backends / "BUILD.bazel").is_file():
        raise UsageError(f"there is no {backends}/BUILD.bazel: run this at the root of a ptekit checkout")
    folder = backends / name
    if folder.exists() or name in backend_names():
        raise UsageError(f"there is a backend named {name} already")

    substitutions = {"name": name, "Name": name.title().replace("_", "")}
    try:
        # The folder appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=backends, prefix=".") as scratch:
            for template, file in _FILES.items():
                path = Path(scratch, name, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(Template((_TEMPLATES / template).read_text()).substitute(substitutions))
            Path(scratch, name).rename(folder)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}") from error
    return [folder / file for file in _FILES.values()]
