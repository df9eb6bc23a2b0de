"""Checks the paths of outputs, and writes files atomically."""

import hashlib
import io
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.scratch import scratch_path
from ptekit.frontend.signals import cleaning_up_first, uninterrupted

# A file's bytes, or a function that writes them.
Contents = bytes | Callable[[BinaryIO], object]

_LARGE_WRITE = 4 << 20


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Raises a UsageError if an output cannot be written or would replace an input or another output.

    Commands call this first, so that a bad path fails before the work and not after it.
    """
    taken = {path.resolve(): "an input" for path in inputs}
    for path in filter(None, outputs):
        _check_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is {taken[path.resolve()]} too: write to another file")
        taken[path.resolve()] = "another output"


def require_free(folder: Path) -> None:
    """Raises a UsageError unless the folder is empty or does not exist yet."""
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
    """Returns the path of a file that lies beside a program. By default, that is the file of its weights."""
    return program.parent / (program.name.removesuffix(".pte") + suffix)


def unused_path(stem: str, suffix: str) -> Path | None:
    """Returns a new file's path in the current folder, numbered if need be, or None if that is read-only."""
    if not os.access(os.curdir, os.W_OK):
        return None
    numbered = (f"{stem}-{number}{suffix}" for number in count(2))
    return next(Path(name) for name in chain([stem + suffix], numbered) if not os.path.lexists(name))


def data_suffix(name: str, names: Collection[str]) -> str:
    """Returns the suffix under which one of a program's data files is saved. `names` are those of all."""
    return ".ptd" if len(names) == 1 else f".{name.removesuffix('.ptd')}.ptd"


def size_and_sha256(contents: Contents) -> tuple[int, str]:
    """Returns the size and the digest of a file that is yet to be written, without holding it in memory."""
    digest = hashlib.sha256()
    sizes = []

    def write(chunk: bytes) -> None:
        digest.update(chunk)
        sizes.append(memoryview(chunk).nbytes)

    if isinstance(contents, bytes):
        write(contents)
    else:
        sink: Any = SimpleNamespace(write=write)
        contents(sink)
    return sum(sizes), digest.hexdigest()


def write_atomically(path: Path, contents: Contents) -> None:
    write_together({path: contents})


def write_together(files: Mapping[Path, Contents]) -> None:
    """Replaces all the files or none. No file is touched until all are written under temporary names."""
    check_outputs(files, inputs=())
    with cleaning_up_first(), ExitStack() as cleanup:
        partials = {}
        try:
            for path, contents in files.items():
                partial = _temporary_path(path.resolve(), cleanup)
                partials[path.resolve()] = partial
                _write(partial, contents, like=path)
            with _folders_locked(partials), uninterrupted():
                _replace_all(partials, cleanup)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def _temporary_path(beside: Path, cleanup: ExitStack) -> Path:
    """Returns an unused path in the same folder. `cleanup` deletes any file that is left there."""
    temporary = scratch_path(beside.parent).with_suffix(".partial")
    cleanup.callback(temporary.unlink, missing_ok=True)
    return temporary


class _UncachedFile(io.FileIO):
    """Has the system write a large file out as it grows, and reuse the memory of the parts that are done.

    Gigabytes of weights would otherwise push all else out of the page cache, and each would need new pages.
    """

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        if written >= _LARGE_WRITE and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return written


def _write(path: Path, contents: Contents, like: Path) -> None:
    with io.BufferedWriter(_UncachedFile(path, "xb")) as file:
        # The old file's permissions are copied before there is anything to read.
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(like, path)
        if isinstance(contents, bytes):
            file.write(contents)
        else:
            contents(file)
        file.flush()
        os.fsync(file.fileno())


def _replace_all(partials: Mapping[Path, Path], cleanup: ExitStack) -> None:
    """Renames each partial file to its final path. If one rename fails, the earlier ones are undone."""
    with ExitStack() as undo:
        for path, partial in partials.items():
            if not path.exists():
                undo.callback(path.unlink, missing_ok=True)
            else:
                # Not every file system has hard links.
                with suppress(OSError):
                    backup = _temporary_path(path, cleanup)
                    backup.hardlink_to(path)
                    undo.callback(backup.replace, path)
            partial.replace(path)
        undo.pop_all()


@contextmanager
def _folders_locked(paths: Iterable[Path]) -> Iterator[None]:
    """Locks the files' folders against other saves. The order is fixed, so two saves cannot deadlock."""
    with ExitStack() as locks:
        for folder in sorted({path.parent for path in paths}):
            # Not every file system has locks, and Windows has none for folders.
            with suppress(ImportError, OSError):
                import fcntl

                descriptor = os.open(folder, os.O_RDONLY)
                locks.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not release the lock, if another thread had forked meanwhile.
                locks.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
