"""Writes files atomically."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.scratch import scratch_path
from ptekit.frontend.signals import cleaning_up_first, uninterrupted

Contents = bytes | Callable[[BinaryIO], object]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Lets a bad path fail before the work, and not after it."""
    taken = {path.resolve(): "an input" for path in inputs}
    for path in filter(None, outputs):
        _check_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is {taken[path.resolve()]} too: write to another file")
        taken[path.resolve()] = "another output"


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in use: give a new or an empty folder")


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
    """No file is touched until all are written in full under other names. Then all are replaced, or none."""
    check_outputs(files, inputs=())
    with cleaning_up_first(), ExitStack() as cleanup:
        partials = {}
        try:
            for path, contents in files.items():
                partials[path.resolve()] = partial = _spare_name(path.resolve(), cleanup)
                _write(partial, contents, like=path)
            with _folders_locked(partials), uninterrupted():
                _replace_all(partials, cleanup)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def _spare_name(path: Path, cleanup: ExitStack) -> Path:
    spare = scratch_path(path.parent).with_suffix(".partial")
    cleanup.callback(spare.unlink, missing_ok=True)
    return spare


def _write(path: Path, contents: Contents, like: Path) -> None:
    with path.open("xb") as file:
        # Before there is anything to read.
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(like, path)
        if isinstance(contents, bytes):
            file.write(contents)
        else:
            contents(file)
        file.flush()
        os.fsync(file.fileno())


def _replace_all(partials: Mapping[Path, Path], cleanup: ExitStack) -> None:
    with ExitStack() as undo:
        for path, partial in partials.items():
            if not path.exists():
                undo.callback(path.unlink, missing_ok=True)
            else:
                # Not every file system has hard links.
                with suppress(OSError):
                    (old := _spare_name(path, cleanup)).hardlink_to(path)
                    undo.callback(old.replace, path)
            partial.replace(path)
        undo.pop_all()


@contextmanager
def _folders_locked(paths: Iterable[Path]) -> Iterator[None]:
    """Against other saves, and in one order, so that two cannot wait for each other."""
    with ExitStack() as locks:
        for folder in sorted({path.parent for path in paths}):
            # Nor has every file system locks, and Windows has none for folders.
            with suppress(ImportError, OSError):
                import fcntl

                locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not release it, if another thread had forked meanwhile.
                locks.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
