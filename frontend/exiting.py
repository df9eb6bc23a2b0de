"""Ends a command's process without Python's teardown, which takes seconds once PyTorch is imported."""

import atexit
import ctypes
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@contextmanager
def exiting_without_teardown() -> Iterator[None]:
    """If the block exits with a status, ends the process once the exit handlers that it added have run."""
    status = None

    def exit_at_once() -> None:
        if isinstance(status, int):
            _flush_open_files()
            os._exit(status)

    # Handlers run in reverse order, so this one follows those that remove temporary files.
    atexit.register(exit_at_once)
    try:
        yield
    except SystemExit as leaving:
        status = leaving.code
        raise


def _flush_open_files() -> None:
    """Writes what is buffered for the standard streams, and for files that a model's code has left open."""
    left_open = [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]
    # The collector does not list what is frozen, as the standard streams may be.
    for file in filter(None, [*left_open, sys.stdout, sys.stderr]):
        # It may be closed already, or be a broken pipe.
        with suppress(OSError, ValueError):
            file.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
