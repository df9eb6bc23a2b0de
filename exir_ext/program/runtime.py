"""Runs programs in ExecuTorch's own runtime. That is in a child process, since it aborts on some errors."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.running import FOLDER, Outcome, Request, Runtime

# A method's name, and its inputs.
Call = tuple[str, Sequence[Any]]


class RuntimeFailure(PtekitError):
    """The runtime refused a program, or died running it."""


class RuntimeProcess:
    """Starts on first use, and again after a crash."""

    def __init__(self, runtimes: Sequence[Runtime]) -> None:
        self._runtimes = list(runtimes)
        self._scratch = tempfile.TemporaryDirectory(prefix="ptekit-")
        self._log = Path(self._scratch.name, "log")
        self._child: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def run(self, program: Path, calls: Sequence[Call], data: Path | None = None) -> list[list[Any]]:
        """The outputs of each call, in order, on one loaded program. `data` is its `.ptd`."""
        return [each.outputs for each in self.ask(Request(program, data, calls))]

    def keep(self, program: Path, data: Path | None = None) -> Callable[[str, Sequence[Any]], list[Any]]:
        """Loads a program for calls that depend on one another's results. Any other request ends that."""
        program = program.resolve()
        self.ask(Request(program, data, stays=True, reloads=True))
        child = self._child

        def call(method: str, inputs: Sequence[Any]) -> list[Any]:
            if self._child is not child:
                raise RuntimeFailure("the runtime has stopped, and the program's state went with it")
            return self.ask(Request(program, data, [(method, inputs)], stays=True))[0].outputs

        return call

    def time(self, program: Path, call: Call, repeats: int = 3) -> tuple[list[Any], float]:
        """A call's outputs, and its least seconds once a first call has compiled the shaders."""
        first, *rest = self.ask(Request(program, calls=[call] * (1 + repeats)))
        return first.outputs, min(each.seconds for each in rest)

    def ask(self, request: Request) -> list[Outcome]:
        paths = {name: path.resolve() for name, path in vars(request).items() if isinstance(path, Path)}
        self._log.write_bytes(b"")
        try:
            if self._child is None:
                self._start()
            self._send(replace(request, **paths))  # type: ignore[arg-type]
            # The number of each call as it starts, and then the results.
            while isinstance(reply := pickle.load(self._child.stdout), int):
                if not request.stays:
                    announce(f"running call {reply} of {len(request.calls)}")
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            self._stop()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise RuntimeFailure(f"the runtime crashed with {how}{self._last_words()}") from None
        except BaseException:
            # Its reply would be taken for that to the next request.
            self._stop()
            raise
        if isinstance(reply, str):
            # It may be in any state.
            self._stop()
            raise RuntimeFailure(f"the runtime failed: {reply}{self._last_words()}")
        return reply

    def _start(self) -> None:
        settings: dict[str, str] = {}
        for runtime in self._runtimes:
            settings |= {
                name: value.replace(FOLDER, self._scratch.name) for name, value in runtime.environment.items()
            }
            for name, contents in runtime.files.items():
                Path(self._scratch.name, name).write_bytes(contents)
        # The runtime leaves libraries in the temporary folder when it dies.
        settings |= {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TMPDIR": self._scratch.name,
        }
        command = (sys.executable, "-P", "-m", "ptekit.exir_ext.program.runtime_worker")
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=os.environ | settings
            )
        # An estimate is of no use to the child, and its module could be slow to import.
        self._send([replace(runtime, seconds_for=None) for runtime in self._runtimes])

    def _send(self, message: object) -> None:
        pickle.dump(message, self._child.stdin)
        self._child.stdin.flush()

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            child.communicate()

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [
            line.strip() for line in lines if re.search(r"Error\b|[Ff]ail|what\(\)|missing|not found", line)
        ]
        return "".join(f"\n  {line[:300]}" for line in list(dict.fromkeys(errors))[:5])
