"""Runs compilers, on several threads, so that an interrupt ends them all at once."""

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


class _Crew:
    """The programs that some threads have started."""

    def __init__(self) -> None:
        self.lock, self.is_stopped = threading.Lock(), False
        self.running: set[subprocess.Popen[str]] = set()

    def stop(self) -> None:
        with self.lock:
            self.is_stopped = True
            for child in self.running:
                _kill(child)


_thread = threading.local()


@contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """If the block fails, the waiting jobs are dropped, and the programs of the others are killed."""
    crew = _Crew()
    pool = ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "crew", crew))
    try:
        yield pool
        pool.shutdown()
    except BaseException:
        crew.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def check_still_wanted() -> None:
    """For a job to call between steps that cannot be interrupted."""
    if _own_crew().is_stopped:
        raise CancelledError


def run_child(
    command: Sequence[str | Path], cwd: Path | None, environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """The program gets a temporary folder of its own, so that it leaves nothing however it ends."""
    with ScratchFolder() as scratch:
        return _run(command, cwd, {**environment, "TMPDIR": str(scratch)})


def _run(
    command: Sequence[str | Path], cwd: Path | None, environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    crew = _own_crew()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with crew.lock:
        check_still_wanted()
        # A group of its own, since g++ leaves the work to programs that would outlive it.
        child = subprocess.Popen(command, cwd=cwd, env=environment, process_group=0, **pipes)
        crew.running.add(child)
    with child:
        try:
            output, errors = child.communicate()
        except BaseException:
            _kill(child)
            raise
        finally:
            with crew.lock:
                crew.running.remove(child)
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _own_crew() -> _Crew:
    return vars(_thread).setdefault("crew", _Crew())


def _kill(child: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
