"""Temporary folders and files that do not outlive the process that created them, even if it is killed.

A killed process cleans up nothing, and a library must not take over its host's signal handlers. So each
temporary name contains a token of this process, and a shell waits for the process to end and then removes the
paths with that token. A forked child has a token of its own, and leaves its parent's files alone.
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

# This script reads path prefixes from a pipe until the writer has gone, and then removes what starts with a
# prefix and the token, which is `$0`. It runs in the background, so that the host process has no child to
# wait for. The second attempt to remove is for a compiler that was still writing.
_CLEANUP_SCRIPT = """
trap '' HUP INT TERM
exec 3<&0
(
  while IFS= read -r start <&3; do set -- "$@" "$start$0"; done
  for start; do
    command -p rm -rf -- "$start"* || { command -p sleep 2; command -p rm -rf -- "$start"*; }
  done
) &
"""


class _Cleaner:
    """The shell that cleans up after this process. It is started when the first path is asked for."""

    def __init__(self) -> None:
        self._token = secrets.token_hex(8)
        self._prefixes: set[str] = set()
        self._pipe: int | None = None

    def new_path(self, prefix: str) -> Path:
        if prefix not in self._prefixes:
            self._prefixes.add(prefix)
            # Without a shell, as on Windows, files are left behind only if the process is killed.
            with suppress(OSError):
                self._send_prefix(prefix)
        return Path(f"{prefix}{self._token}-{secrets.token_hex(4)}")

    def reset_after_fork(self) -> None:
        """Detaches a forked child from its parent's shell, which the child's open pipe would keep waiting."""
        if self._pipe is not None:
            os.close(self._pipe)
        self._token = secrets.token_hex(8)
        self._prefixes = set()
        self._pipe = None

    def _send_prefix(self, prefix: str) -> None:
        if self._pipe is None:
            read_end, self._pipe = os.pipe()
            try:
                subprocess.run(
                    ["/bin/sh", "-c", _CLEANUP_SCRIPT, self._token],
                    stdin=read_end,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    # A signal to this process's group must not reach the shell.
                    start_new_session=True,
                )
            finally:
                os.close(read_end)
        os.write(self._pipe, os.fsencode(prefix) + b"\n")


_cleaner = _Cleaner()
_lock = ProcessLock(after_fork=_cleaner.reset_after_fork)


def scratch_path(parent: Path | None = None) -> Path:
    """Returns an unused path in the temporary folder, or a hidden one in `parent`. A suffix may be added."""
    prefix = Path(tempfile.gettempdir(), "ptekit-") if parent is None else parent / ".ptekit-"
    with _lock:
        return _cleaner.new_path(str(prefix.absolute()))


class ScratchFolder:
    """A private temporary folder.

    It is removed by `remove`, at the end of a `with` block, or when the last reference to this object goes.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self.path = scratch_path(parent)
        self.path.mkdir(mode=0o700)
        self.remove = weakref.finalize(self, _remove_if_owner, self.path, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove_if_owner(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)
