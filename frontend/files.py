"""Writes files atomically."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ptekit.exir_ext.errors import UsageError


def check_writable(path: Path) -> None:
    """Lets a bad path fail before the export, and not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a directory")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its directory is not writable")


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    check_writable(path)
    target = path.resolve()
    partial = target.with_name(f".ptekit-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
