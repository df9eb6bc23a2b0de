"""Runs compilers as child processes, on several threads, so that an interrupt ends them all at once."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ptekit.exir_ext.scratch import ScratchFolder


class _ChildGroup:
    """The child processes that the threads of one pool have started."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_stopped = False
        self.running: set[subprocess.Popen[str]] = set()

    def stop(self) -> None:
        with self.lock:
            self.is_stopped = True
            for child in self.running:
                _kill(child)


_thread = threading.local()


@contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool. If the block raises, queued jobs are dropped and running children are killed."""
    group = _ChildGroup()
    pool = ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "group", group))
    try:
        yield pool
        pool.shutdown()
    except BaseException:
        group.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def raise_if_cancelled() -> None:
    """Raises CancelledError if this thread's pool has stopped. A job calls it between long steps."""
    if _current_group().is_stopped:
        raise CancelledError


def run_child(
    command: Sequence[str | Path], cwd: Path | None, environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """Runs a command with a temporary folder of its own, so that it leaves no files however it ends."""
    with ScratchFolder() as scratch:
        return _run(command, cwd, {**environment, "TMPDIR": str(scratch)})


def _run(
    command: Sequence[str | Path], cwd: Path | None, environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    group = _current_group()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with group.lock:
        raise_if_cancelled()
        # The child leads a process group, since g++ starts further processes that would outlive it.
        child = subprocess.Popen(command, cwd=cwd, env=environment, process_group=0, **pipes)
        group.running.add(child)
    with child:
        try:
            output, errors = child.communicate()
        except BaseException:
            _kill(child)
            raise
        finally:
            with group.lock:
                group.running.remove(child)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _current_group() -> _ChildGroup:
    """Returns the group of this thread's pool. A thread outside any pool gets a group of its own."""
    return vars(_thread).setdefault("group", _ChildGroup())


def _kill(child: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
