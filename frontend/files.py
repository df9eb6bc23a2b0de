"""Writes files atomically."""

import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from ptekit.exir_ext.errors import UsageError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Lets a bad path fail before the work, and not after it."""
    taken = {path.resolve(): "an input" for path in inputs}
    for path in filter(None, outputs):
        _check_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is {taken[path.resolve()]} too: write to another file")
        taken[path.resolve()] = "another output"


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a directory")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its directory is not writable")


def write_atomically(path: Path, contents: bytes | Callable[[BinaryIO], object]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    _check_writable(path)
    target = path.resolve()
    partial = target.with_name(f".ptekit-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            if isinstance(contents, bytes):
                file.write(contents)
            else:
                contents(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
