"""Temporary folders and files that do not outlive the process that made them, even if it is killed.

A killed process cleans up nothing, and a library cannot take over its host's signals. So each name here holds
a token of this process, and a shell waits for the process to end, and then removes the names with that token.
A forked child has a token of its own, and leaves its parent's files alone.
"""

import os
import secrets
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from ptekit.exir_ext.forking import ProcessLock

# It reads the starts of paths until their writer has gone. It runs in the background, so that it is no
# child for the host to wait for. The second attempt is for a compiler that was still writing.
_SWEEP = """
trap '' HUP INT TERM
exec 3<&0
(
  while IFS= read -r start <&3; do set -- "$@" "$start$0"; done
  for start; do
    command -p rm -rf -- "$start"* || { command -p sleep 2; command -p rm -rf -- "$start"*; }
  done
) &
"""


class _Sweeper:
    """The shell of one process. It is started when the first name is asked for."""

    def __init__(self) -> None:
        self._token = secrets.token_hex(8)
        self._starts: set[str] = set()
        self._pipe: int | None = None

    def new_path(self, start: str) -> Path:
        if start not in self._starts:
            self._starts.add(start)
            # Where there is no shell, as on Windows, only a killed process leaves anything.
            with suppress(OSError):
                self._tell(start)
        return Path(f"{start}{self._token}-{secrets.token_hex(4)}")

    def start_afresh(self) -> None:
        """In a forked child, which must not keep its parent's shell waiting."""
        if self._pipe is not None:
            os.close(self._pipe)
        self._token = secrets.token_hex(8)
        self._starts = set()
        self._pipe = None

    def _tell(self, start: str) -> None:
        if self._pipe is None:
            reading, self._pipe = os.pipe()
            try:
                subprocess.run(
                    ["/bin/sh", "-c", _SWEEP, self._token],
                    stdin=reading,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    # A signal to this process's group must spare it.
                    start_new_session=True,
                )
            finally:
                os.close(reading)
        os.write(self._pipe, os.fsencode(start) + b"\n")


_sweeper = _Sweeper()
_lock = ProcessLock(after_fork=_sweeper.start_afresh)


def scratch_path(parent: Path | None = None) -> Path:
    """An unused name in the temporary folder, or a hidden one in `parent`. It may be given a suffix."""
    start = Path(tempfile.gettempdir(), "ptekit-") if parent is None else parent / ".ptekit-"
    with _lock:
        return _sweeper.new_path(str(start.absolute()))


class ScratchFolder:
    """A private folder. `remove`, the end of a `with` block and the last reference each remove it."""

    def __init__(self, parent: Path | None = None) -> None:
        self.path = scratch_path(parent)
        self.path.mkdir(mode=0o700)
        self.remove = weakref.finalize(self, _remove_if_own, self.path, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove_if_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
