"""Runs programs in ExecuTorch's own runtime. That is in a child process, since it aborts on some errors."""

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
from ptekit.exir_ext.running import FOLDER, Outcome, Runtime, RuntimeRequest
from ptekit.exir_ext.scratch import ScratchFolder

# A method's name, and its inputs.
Call = tuple[str, Sequence[Any]]

# How the runtime's `method.cpp` logs an instruction that failed. A program has one chain, and 0x12 is
# `InvalidArgument`. A copy from a GPU fails when that GPU has, so its failure is no rejection.
_REJECTING_INSTRUCTION = re.compile(
    r"KernelCall failed at instruction 0:(\d+) in operator (?!et_copy::)"
    r"|CALL_DELEGATE execute failed at instruction (\d+): 0x12\b"
)
# How its Python binding reports inputs that do not fit the method.
_REJECTED_INPUTS = "set_inputs()"


class RuntimeFailure(PtekitError):
    """The runtime refused a program, or died running it."""


class CallRejected(RuntimeFailure):
    """The runtime refused one call's inputs. The program stays loaded, with its state.

    `instruction` is the number of the one that failed, among the method's. The instructions before it have
    run. It is None if the inputs were refused before any did.
    """

    def __init__(self, message: str, instruction: int | None = None) -> None:
        super().__init__(message)
        self.instruction = instruction


class RuntimeProcess:
    """Starts on first use, and again after a crash. A forked child starts its own.

    Threads take turns. The process inherits `descriptors`, so a request may name them under /proc/self/fd.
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
        """The outputs of each call, in order, on one loaded program. `data` is its `.ptd`."""
        return [each.outputs for each in self.ask(RuntimeRequest(program, data, calls))]

    def keep(self, program: Path, data: Path | None = None) -> Callable[[str, Sequence[Any]], list[Any]]:
        """Loads a program for calls that depend on one another's results. Any other request ends that."""
        request = _with_absolute_paths(RuntimeRequest(program, data, stays=True))
        with self._lock:
            self.ask(replace(request, reloads=True))
            worker = self._worker

        def call(method: str, inputs: Sequence[Any]) -> list[Any]:
            with self._lock:
                if self._worker is not worker:
                    raise RuntimeFailure("the runtime has stopped, and the program's state went with it")
                return self.ask(replace(request, calls=[(method, inputs)]))[0].outputs

        return call

    def time(self, program: Path, call: Call, repeats: int = 3) -> tuple[list[Any], float]:
        """A call's outputs, and its least seconds once a first call has compiled the shaders."""
        first, *rest = self.ask(RuntimeRequest(program, calls=[call] * (1 + repeats)))
        return first.outputs, min(each.seconds for each in rest)

    def ask(self, request: RuntimeRequest) -> list[Outcome]:
        with self._lock:
            if self._worker is None:
                self._worker = _Worker(self._runtimes, self._descriptors, self._search_path)
            try:
                return self._worker.ask(_with_absolute_paths(request))
            except CallRejected:
                raise
            except BaseException:
                # It may be in any state, and a late reply would be taken for that to the next request.
                self.close()
                raise

    def _leave_to_parent(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.disown()


def _with_absolute_paths(request: RuntimeRequest) -> RuntimeRequest:
    """Links stay as they are, since one to a file with no name cannot be resolved."""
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
        # Sent ahead of the first request. An estimate's module could be slow for the child to import.
        self._unsent: list[object] = [[replace(runtime, seconds_for=None) for runtime in runtimes]]

    def ask(self, request: RuntimeRequest) -> list[Outcome]:
        self._log.write_bytes(b"")
        try:
            reply = self._exchange(request)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise RuntimeFailure(f"the runtime crashed with {how}{_last_words(self._logged())}") from None
        if isinstance(reply, str):
            raise _failure(reply, self._logged())
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_pipes()
        self._scratch.remove()

    def disown(self) -> None:
        """In a forked child. The worker ends when its pipes close, so only the parent may hold them."""
        self._close_pipes()
        # Popen learns that the process is not its own, and so does not warn that it still runs.
        self._process.poll()

    def _exchange(self, request: RuntimeRequest) -> list[Outcome] | str:
        """The outcome of each call, or what went wrong."""
        with open(self._requests.fileno(), "wb", closefd=False) as requests:
            for message in (*self._unsent, request):
                pickle.dump(message, requests)
        self._unsent.clear()
        with open(self._replies.fileno(), "rb", closefd=False) as replies:
            # The number of each call comes as it starts.
            while isinstance(reply := pickle.load(replies), int):
                if not request.stays:
                    announce(f"running call {reply} of {len(request.calls)}")
        return reply

    def _close_pipes(self) -> None:
        self._requests.close()
        self._replies.close()

    def _logged(self) -> str:
        return self._log.read_text(errors="replace")


def _failure(error: str, log: str) -> RuntimeFailure:
    """`error` is the exception that the worker caught."""
    if found := _REJECTING_INSTRUCTION.search(log):
        return CallRejected(f"the runtime rejected the call{_last_words(log)}", int(found[1] or found[2]))
    if _REJECTED_INPUTS in error:
        return CallRejected(f"the runtime rejected the call: {error}")
    return RuntimeFailure(f"the runtime failed: {error}{_last_words(log)}")


def _last_words(log: str) -> str:
    errors = [
        line.strip()
        for line in log.splitlines()
        if re.search(r"Error\b|[Ff]ail|what\(\)|missing|not found|out of (range|bounds)", line)
    ]
    return "".join(f"\n  {line[:300]}" for line in list(dict.fromkeys(errors))[:5])
