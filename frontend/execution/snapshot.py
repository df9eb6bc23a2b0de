"""Private copies of a program and its weights, which nothing that happens to their paths can change.

Holding the files open would not do: the runtime maps them, and would see them being overwritten in place.
"""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import read_data_file
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.inspection import inspect

# The files are read up to this many times, in case another process is replacing them.
_ATTEMPTS = 5


class Snapshot:
    """Copies of a program and its data file, with an inspection of the program.

    `program` and `data` are the paths of the copies. A child process needs `descriptors` to open them.
    """

    def __init__(self, path: str | os.PathLike[str], data: str | os.PathLike[str] | None) -> None:
        self._copies = ExitStack()
        self.descriptors: list[int] = []
        for _ in range(_ATTEMPTS):
            try:
                if self._take(path, data):
                    return
            except BaseException:
                self.close()
                raise
            self.close()
        raise UsageError(f"cannot load {path}: it keeps changing while it is being read")

    def close(self) -> None:
        self._copies.close()
        self.descriptors = []

    def _take(self, path: str | os.PathLike[str], data: str | os.PathLike[str] | None) -> bool:
        """Inspects and copies the files, and says whether they stayed unchanged meanwhile."""
        version = _version(Path(path))
        # Inspecting comes first, so that a bad file is refused before it is copied.
        self.inspection = inspect(path)
        self.program = self._copy(Path(path))
        self.original_data = data_file(self.inspection, data)
        self.data: Path | None = None
        if self.original_data:
            data_version = _version(self.original_data)
            self.data = self._copy(self.original_data)
            if _version(self.original_data) != data_version:
                return False
            if not read_data_file(self.data).keys() >= set(self.inspection.external_data.keys):
                return False
        return _version(Path(path)) == version

    def _copy(self, source: Path) -> Path:
        try:
            if sys.platform != "linux":
                return shutil.copyfile(source, self._copies.enter_context(ScratchFolder()) / source.name)
            try:
                return self._copy_to_unnamed(source, tempfile.gettempdir())
            except OSError:
                # With no room on disk, memory will do.
                return self._copy_to_unnamed(source, "/dev/shm")
        except OSError as error:
            raise UsageError(
                f"cannot make a private copy of {source}: {error.strerror}. Set TMPDIR to a folder with room"
            ) from error

    def _copy_to_unnamed(self, source: Path, folder: str) -> Path:
        """Copies to an unnamed file, which the system frees once no process has it open, even on a crash."""
        with ExitStack() as undo:
            file = undo.enter_context(tempfile.TemporaryFile(prefix="ptekit-", dir=folder))
            path = shutil.copyfile(source, Path(f"/proc/self/fd/{file.fileno()}"))
            self._copies.push(undo.pop_all())
        self.descriptors.append(file.fileno())
        return path


def _version(path: Path) -> tuple[int, ...] | None:
    """Returns a value that differs once the file has been replaced, written to or deleted."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
