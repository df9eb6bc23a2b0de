"""Runs programs on ExecuTorch's runtime. That runs in a child process, since it aborts on some errors."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.forking import ProcessLock
from ptekit.exir_ext.running import FOLDER, CallResult, Runtime, RuntimeRequest
from ptekit.exir_ext.scratch import ScratchFolder

# A call is a method's name and the inputs for it.
Call = tuple[str, Sequence[Any]]

# Matches how the runtime's `method.cpp` logs an instruction that failed. A program has one chain, and 0x12 is
# `InvalidArgument`. A failed copy from a GPU means that the GPU failed, so it does not count as a rejection.
_REJECTING_INSTRUCTION = re.compile(
    r"KernelCall failed at instruction 0:(\d+) in operator (?!et_copy::)"
    r"|CALL_DELEGATE execute failed at instruction (\d+): 0x12\b"
)
# The runtime's Python binding names this function when inputs do not fit the method.
_REJECTED_INPUTS = "set_inputs()"
# A message quotes the lines of the runtime's log that match this, within the two limits.
_ERROR_LINE = re.compile(r"Error\b|[Ff]ail|what\(\)|missing|not found|out of (range|bounds)")
_MAX_QUOTED_LINES = 5
_MAX_QUOTED_LENGTH = 300


class RuntimeFailure(PtekitError):
    """The error for a runtime that refused a program, or died while running it."""


class CallRejected(RuntimeFailure):
    """The error for a call whose inputs the runtime refused. The program stays loaded, with its state.

    `instruction` is the index, within the method, of the instruction that failed. The instructions before it
    have run. It is None if the inputs were refused before any instruction ran.
    """

    def __init__(self, message: str, instruction: int | None = None) -> None:
        super().__init__(message)
        self.instruction = instruction


class RuntimeProcess:
    """A child process that runs ExecuTorch's runtime, and serves one thread at a time.

    It starts on first use, and again after a crash. A forked child starts its own. The process inherits
    `descriptors`, so a request may name them under /proc/self/fd.
    """

    def __init__(self, runtimes: Sequence[Runtime], descriptors: Sequence[int] = ()) -> None:
        self._runtimes = list(runtimes)
        self._descriptors = descriptors
        # The working directory may have changed by the time that the process starts.
        self._search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._worker: _Worker | None = None
        self._lock = ProcessLock(after_fork=self._leave_to_parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if worker := self._worker:
                self._worker = None
                worker.stop()

    def run(self, program: Path, calls: Sequence[Call], data: Path | None = None) -> list[list[Any]]:
        """Loads a program once, and returns the outputs of each call. `data` is the program's `.ptd` file."""
        return [outcome.outputs for outcome in self.ask(RuntimeRequest(program, data, calls))]

    def keep(self, program: Path, data: Path | None = None) -> Callable[[str, Sequence[Any]], list[Any]]:
        """Loads a program, and returns a function that calls its methods while keeping its state.

        Any other request to this process unloads the program.
        """
        request = _with_absolute_paths(RuntimeRequest(program, data, keeps_loaded=True))
        with self._lock:
            self.ask(replace(request, reloads=True))
            worker = self._worker

        def call(method: str, inputs: Sequence[Any]) -> list[Any]:
            with self._lock:
                if self._worker is not worker:
                    raise RuntimeFailure("the runtime has stopped, and the program's state went with it")
                return self.ask(replace(request, calls=[(method, inputs)]))[0].outputs

        return call

    def ask(self, request: RuntimeRequest) -> list[CallResult]:
        """Sends a request to the process, and returns the outcome of each of its calls."""
        with self._lock:
            if self._worker is None:
                self._worker = _Worker(self._runtimes, self._descriptors, self._search_path)
            try:
                return self._worker.ask(_with_absolute_paths(request))
            except CallRejected:
                raise
            except BaseException:
                # The worker may be in any state, and a late reply would be mistaken for the next one.
                self.close()
                raise

    def _leave_to_parent(self) -> None:
        """Drops the parent's worker in a forked child, without stopping it."""
        if worker := self._worker:
            self._worker = None
            worker.disown()


def _with_absolute_paths(request: RuntimeRequest) -> RuntimeRequest:
    """Makes a request's paths absolute. Links are kept, since one to a nameless file cannot be resolved."""
    return replace(
        request,
        program=request.program.absolute(),
        data=request.data and request.data.absolute(),
        etdump=request.etdump and request.etdump.absolute(),
    )


class _Worker:
    """One run of `runtime_worker`, with its pipes and its temporary folder."""

    def __init__(self, runtimes: Sequence[Runtime], descriptors: Sequence[int], search_path: str) -> None:
        self._scratch = ScratchFolder()
        folder = self._scratch.path
        self._log = folder / "log"
        environment = dict(os.environ)
        for runtime in runtimes:
            for name, value in runtime.environment.items():
                environment[name] = value.replace(FOLDER, str(folder))
            for name, contents in runtime.files.items():
                (folder / name).write_bytes(contents)
        environment["PYTHONPATH"] = search_path
        # The runtime leaves libraries in the temporary folder when it dies.
        environment["TMPDIR"] = str(folder)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                (sys.executable, "-P", "-m", "ptekit.exir_ext.program.runtime_worker"),
                # A forked child must be able to close the pipes with nothing to flush and no lock to take.
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=descriptors,
                env=environment,
            )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = self._process.stdout
        # The runtimes are sent ahead of the first request. `seconds_for` is left out, since its module could
        # be slow for the child to import.
        self._unsent: list[object] = [[replace(runtime, seconds_for=None) for runtime in runtimes]]

    def ask(self, request: RuntimeRequest) -> list[CallResult]:
        self._log.write_bytes(b"")
        try:
            reply = self._exchange(request)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise RuntimeFailure(f"the runtime crashed with {how}{_quoted_errors(self._logged())}") from None
        if isinstance(reply, str):
            raise _failure(reply, self._logged())
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_pipes()
        self._scratch.remove()

    def disown(self) -> None:
        """Lets go of the worker in a forked child.

        The worker ends when its pipes close, so only the parent may hold them open.
        """
        self._close_pipes()
        # Popen learns that the process is not its own, and so does not warn that it still runs.
        self._process.poll()

    def _exchange(self, request: RuntimeRequest) -> list[CallResult] | str:
        """Returns the outcome of each call, or the text of the error that the worker caught."""
        with open(self._requests.fileno(), "wb", closefd=False) as requests:
            for message in (*self._unsent, request):
                pickle.dump(message, requests)
        self._unsent.clear()
        with open(self._replies.fileno(), "rb", closefd=False) as replies:
            # Before the reply, the worker sends the number of each call as it starts that call.
            while isinstance(reply := pickle.load(replies), int):
                if not request.keeps_loaded:
                    announce(f"running call {reply} of {len(request.calls)}")
        return reply

    def _close_pipes(self) -> None:
        self._requests.close()
        self._replies.close()

    def _logged(self) -> str:
        return self._log.read_text(errors="replace")


def _failure(error: str, log: str) -> RuntimeFailure:
    """Returns the exception to raise for an error that the worker caught, given the runtime's log."""
    if match := _REJECTING_INSTRUCTION.search(log):
        return CallRejected(f"the runtime rejected the call{_quoted_errors(log)}", int(match[1] or match[2]))
    if _REJECTED_INPUTS in error:
        return CallRejected(f"the runtime rejected the call: {error}")
    return RuntimeFailure(f"the runtime failed: {error}{_quoted_errors(log)}")


def _quoted_errors(log: str) -> str:
    """Returns the first distinct error lines of the runtime's log, indented to follow a message."""
    errors = list(dict.fromkeys(line.strip() for line in log.splitlines() if _ERROR_LINE.search(line)))
    return "".join(f"\n  {line[:_MAX_QUOTED_LENGTH]}" for line in errors[:_MAX_QUOTED_LINES])
