"""Runs a `.pte` on ExecuTorch's own runtime, with any backend."""

import atexit
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.running import RuntimeRequest


class RealRuntime:
    """A runner that makes calls in order on one loaded program, and returns the outputs of each.

    A program is bytes, a `Lowered` or an ExecutorchProgramManager.
    """

    def __init__(self, find_runtime):
        self._find_runtime = find_runtime

    @cached_property
    def _process(self):
        process = RuntimeProcess(list(filter(None, [self._find_runtime()])))
        atexit.register(process.close)
        return process

    def __call__(self, program, calls, method="forward"):
        return self.methods(program, [(method, inputs) for inputs in calls])

    def methods(self, program, calls):
        """Makes calls that each name their method, as (method, inputs)."""
        with self._saved(program) as (path, data):
            return self._process.run(path, calls, *data)

    def results(self, program, calls):
        """Makes calls as `methods` does, and returns the `CallResult` of each: its outputs and launches."""
        with self._saved(program) as (path, data):
            return self._process.ask(RuntimeRequest(path, *data, calls=calls))

    @contextmanager
    def loaded(self, program, method="forward"):
        """Yields a function that makes one call, so that a test can go on after a call that is refused."""
        with self._saved(program) as (path, data):
            call = self._process.keep(path, *data)
            yield lambda *inputs: call(method, inputs)

    @contextmanager
    def loaded_for_results(self, program, method="forward"):
        """Yields a function like that of `loaded`, which returns the call's `CallResult`."""
        with self._saved(program) as (path, data):
            request = RuntimeRequest(path, *data, keeps_loaded=True)
            yield lambda *inputs: self._process.ask(replace(request, calls=[(method, inputs)]))[0]

    @contextmanager
    def _saved(self, program):
        """Yields the path of a temporary copy of the program, and the paths of its `.ptd` files."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.pte")
            if isinstance(program, bytes):
                path.write_bytes(program)
            else:
                program.save(str(path))
            if isinstance(program, ExecutorchProgramManager):
                program.write_tensor_data_to_file(scratch)
            yield path, list(Path(scratch).glob("*.ptd"))
