"""Writes files atomically."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from ptekit.exir_ext.errors import UsageError

Contents = bytes | Callable[[BinaryIO], object]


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


def data_path(program: Path, suffix: str = ".ptd") -> Path:
    """Where a program's weights are, if they are not inside it."""
    return program.parent / (program.name.removesuffix(".pte") + suffix)


def write_atomically(path: Path, contents: Contents) -> None:
    write_together({path: contents})


def write_together(files: Mapping[Path, Contents]) -> None:
    """No file is touched until all are written in full under other names."""
    check_outputs(files, inputs=())
    partials = {path: path.resolve().with_name(f".ptekit-{secrets.token_hex(6)}.partial") for path in files}
    try:
        for path, contents in files.items():
            with partials[path].open("xb") as file:
                if isinstance(contents, bytes):
                    file.write(contents)
                else:
                    contents(file)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path.resolve())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
