"""Runs jobs in child processes, so that a backend which crashes or hangs ends only its case."""

import contextvars
import faulthandler
import gc
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TextIO, TypeAlias, TypeVar

from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.threads import single_threaded_operators
from ptekit.frontend.conformance.checker import Checker
from ptekit.frontend.conformance.outcomes import Fault, Outcome, Status
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.signals import stopping_by_exception

T = TypeVar("T")
# A function that can be pickled. A worker calls it with its own checker.
Job: TypeAlias = Callable[[Checker], T]

# A forked worker need not import PyTorch again, which makes a crash cheap. Only Linux forks safely.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
# A worker that is told to stop has this long to end the compilers that it started.
_GRACE_SECONDS = 2
# These match the start of faulthandler's report, and the innermost frame of each thread in it.
_REPORT_START = re.compile(r"^(?:Fatal Python error|Timeout \()", re.MULTILINE)
_INNERMOST_FRAME = re.compile(r'most recent call first\):\n  File "(.*)", line (\d+) in (.*)')
_LONGEST_QUOTE = 200
_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")


class Workers:
    """Up to `count` child processes. One that dies, or spends `timeout` seconds on a job, is replaced."""

    def __init__(self, settings: Settings, count: int, timeout: float) -> None:
        self._settings = settings
        self._count = count
        self._timeout = timeout
        self._idle: list[_Worker] = []
        # The position of each busy worker's job.
        self._busy: dict[_Worker, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (*self._idle, *self._busy):
            worker.stop()

    def run(self, job: Job[T]) -> T | Outcome:
        ((result, _seconds),) = self.map([job])
        return result

    def map(self, jobs: Iterable[Job[T]]) -> Iterator[tuple[T | Outcome, float]]:
        """Yields each job's result and time, in order. The result of a crash or a hang is its outcome."""
        pending = deque(enumerate(jobs))
        finished: dict[int, tuple[T | Outcome, float]] = {}
        for position in range(len(pending)):
            while position not in finished:
                while pending and len(self._busy) < self._count:
                    self._start(*pending.popleft())
                finished |= self._collect()
            yield finished.pop(position)

    def _start(self, position: int, job: Job[Any]) -> None:
        worker = self._idle.pop() if self._idle else _Worker(self._settings, self._timeout)
        self._busy[worker] = position
        worker.begin(job)

    def _collect(self) -> dict[int, tuple[Any, float]]:
        """Waits until some jobs have ended, and returns their results and times by position."""
        ready = set(wait([handle for worker in self._busy for handle in worker.handles]))
        results = {}
        for worker in [worker for worker in self._busy if ready.intersection(worker.handles)]:
            result = worker.finish()
            results[self._busy.pop(worker)] = result
            if not worker.is_stopped:
                self._idle.append(worker)
        return results


class _Worker:
    """One child process, with its pipe and the log of what it prints."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self._timeout = timeout
        self._scratch = ScratchFolder()
        self._log = self._scratch.path / "log"
        self._pipe, childs_end = _CONTEXT.Pipe()
        arguments = (childs_end, self._pipe, self._log, settings, timeout)
        self._process = _CONTEXT.Process(target=_become_worker, args=arguments)
        self._process.start()
        childs_end.close()
        self._began = 0.0
        self.is_stopped = False

    @property
    def handles(self) -> tuple[Connection, int]:
        """One of these becomes ready when the job ends, however it ends."""
        return self._pipe, self._process.sentinel

    def begin(self, job: Job[Any]) -> None:
        self._log.write_bytes(b"")
        self._began = time.monotonic()
        # If the child has died, `finish` reports that.
        with suppress(ConnectionError):
            self._pipe.send_bytes(pickle.dumps(job))

    def finish(self) -> tuple[Any, float]:
        seconds = time.monotonic() - self._began
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                return pickle.loads(self._pipe.recv_bytes()), seconds
        self._process.join(_GRACE_SECONDS)
        log = self._log.read_text(errors="replace")
        self.stop()
        return self._death(log, seconds), seconds

    def stop(self) -> None:
        """Ends the child, and whatever it has started."""
        self._process.terminate()
        self._process.join(_GRACE_SECONDS)
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._scratch.remove()
        self.is_stopped = True

    def _death(self, log: str, seconds: float) -> Outcome:
        """Describes how the child died, and where."""
        # The main thread is listed last.
        frames = _INNERMOST_FRAME.findall(log)
        where = "".join(f" (at {Path(file).name}:{line}, in {name})" for file, line, name in frames[-1:])
        if seconds >= self._timeout:
            return Outcome(Status.WRONG, f"it did not end within {self._timeout:g} s{where}", Fault.HANG)
        status = self._process.exitcode
        how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
        printed = _REPORT_START.split(log)[0].strip().splitlines()
        last_line = "".join(f"\n  it last printed: {line[:_LONGEST_QUOTE]}" for line in printed[-1:])
        return Outcome(Status.WRONG, f"the process ended with {how}{where}{last_line}", Fault.CRASH)


def _become_worker(
    pipe: Connection, parents_end: Connection, log: Path, settings: Settings, timeout: float
) -> None:
    parents_end.close()
    # The worker leads a process group, so that a runtime which hangs can be killed along with it.
    os.setsid()
    output = log.open("a", buffering=1, errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = output
    _report_crashes(output)
    # The garbage collector would otherwise scan all of PyTorch's objects again and again.
    gc.freeze()
    # In an empty context, none of the parent's listeners hears the worker's progress.
    contextvars.Context().run(_serve, pipe, settings, timeout)


def _report_crashes(output: TextIO) -> None:
    """Makes a crash print the stack and end the process. A library's own handler may hang after a fork."""
    faulthandler.disable()
    for number in signal.Signals:
        if number.name in _CRASH_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(output)


def _serve(pipe: Connection, settings: Settings, timeout: float) -> None:
    with stopping_by_exception(), single_threaded_operators(), Checker(settings) as checker:
        while True:
            try:
                job = pickle.loads(pipe.recv_bytes())
            except EOFError:
                return
            # This ends the process even if native code holds the interpreter's lock, or the parent has gone.
            faulthandler.dump_traceback_later(timeout, exit=True)
            result = job(checker)
            faulthandler.cancel_dump_traceback_later()
            pipe.send_bytes(pickle.dumps(result))
