"""Writes the folder of a new backend: beside those of a checkout, or as a package of its own."""

import keyword
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from string import Template

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wheel import executorch_file
from ptekit.frontend.discovery import backend_names

_TEMPLATES = Path(__file__).with_name("templates")
# Each table maps the path of a file to the name of its template.
_PACKAGE = {
    "__init__.py": "init",
    "backend.py": "backend",
    "rules.py": "rules",
    "payload.py": "payload",
    "runtime/delegate.cpp": "delegate",
}
_TESTS = {
    "tests/backend_test.py": "test",
    "tests/model.py": "model",
    "tests/delegate_test.cpp": "delegate_test",
}
_PLUGIN = {
    "README.md": "readme",
    "pyproject.toml": "pyproject",
    "CMakeLists.txt": "cmake",
    ".gitignore": "gitignore",
    "tests/conformance_test.py": "conformance_test",
    "tests/known_failures.txt": "known_failures",
}
_LONGEST_NAME = 20
# Every backend has targets, folders or classes with these names.
_RESERVED = (
    "all",
    "conformance",
    "delegate",
    "delegate_test",
    "files",
    "program",
    "runtime",
    "shared",
    "tests",
    "unit_tests",
)


def scaffold(name: str, backends: Path) -> list[Path]:
    """Writes a new backend into a checkout's folder of backends, and returns the paths of its files."""
    _check_name(name)
    if not (backends / "BUILD.bazel").is_file():
        raise UsageError(
            f"there is no {backends}/BUILD.bazel: run this at the root of a ptekit checkout, "
            "or add --plugin for a package of its own"
        )
    files = {"BUILD.bazel": "build", **_PACKAGE, **_TESTS}
    return _write(backends / name, files, package=f"ptekit.backends.{name}")


def scaffold_plugin(name: str, parent: Path) -> list[Path]:
    """Writes a new backend as an installable project in `parent`, and returns the paths of its files."""
    _check_name(name)
    _require_absent(parent / name)
    package = f"{name}_backend"
    # Python takes any folder on its path for a package, so the project's own name must be free too.
    for module in (name, package):
        if module in sys.stdlib_module_names or module in sys.modules or find_spec(module):
            raise UsageError(f"there is a Python package named {module} already: choose another name")
    sources = {f"src/{package}/{path}": template for path, template in _PACKAGE.items()}
    return _write(parent / name, {**_PLUGIN, **sources, **_TESTS}, package)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > _LONGEST_NAME:
        raise UsageError(
            f"{name!r} cannot name a backend: use up to {_LONGEST_NAME} lower-case letters and digits, "
            "starting with a letter, with single underscores between words"
        )
    if keyword.iskeyword(name) or name in _RESERVED:
        raise UsageError(f"{name!r} cannot name a backend: it is a reserved word")
    # Names such as `npu2` and `npu_2` would give their delegates one id.
    for other in backend_names():
        if _camel_case(other) == _camel_case(name):
            raise UsageError(f"there is a backend named {other} already")
    if any(executorch_file("lib").glob(f"libexecutorch_backend_{name}.*")):
        raise UsageError(f"ExecuTorch's runtime has a delegate named {name} already: choose another name")


def _camel_case(name: str) -> str:
    return name.title().replace("_", "")


def _require_absent(folder: Path) -> None:
    if os.path.lexists(folder):
        raise UsageError(f"{folder} exists already: move it away, or choose another name")


def _write(folder: Path, files: Mapping[str, str], package: str) -> list[Path]:
    """Fills in the templates for the backend of the folder's name. The folder appears whole or not at all."""
    _require_absent(folder)
    name = folder.name
    words = {"name": name, "Name": _camel_case(name), "NAME": name.upper(), "package": package}
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            for file, template in files.items():
                path = Path(scratch, name, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                # Any other `$` is CMake's or Bazel's.
                path.write_text(
                    Template((_TEMPLATES / f"{template}.tmpl").read_text()).safe_substitute(words)
                )
            Path(scratch, name).rename(folder)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}") from error
    return [folder / file for file in files]
