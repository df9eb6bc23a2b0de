"""Hashes the part of ptekit that can affect a compiled library: this backend and the shared layer."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

# The folder of the `ptekit` package. Resolving links would leave Bazel's runfiles for the checkout.
_ROOT = Path(__file__).parents[3]
_PACKAGES = ("backends/cuda", "exir_ext")
# A wheel, a checkout and Bazel's runfiles differ in whether they have these.
_IGNORED_NAMES = ("tests", "__pycache__", "BUILD.bazel")


def source_digest(root: Path = _ROOT) -> str:
    """Returns a digest of the path and contents of every file in those packages, at any depth."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in _files_under(package, root):
            content = (root / path).read_bytes()
            # Bazel adds empty `__init__.py` files of its own.
            if content:
                digest.update(f"{path} {len(content)}\n".encode())
                digest.update(content)
    return digest.hexdigest()


def _files_under(folder: str, root: Path) -> Iterator[str]:
    """Yields the paths of a folder's source files, relative to `root` and in a fixed order."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if entry.name in _IGNORED_NAMES or entry.name.startswith(".") or entry.name.endswith(".pyc"):
            continue
        if entry.is_dir():
            yield from _files_under(f"{folder}/{entry.name}", root)
        elif entry.is_file():
            yield f"{folder}/{entry.name}"
