"""Runs a `.pte` on ExecuTorch's own runtime, with any backend."""

import atexit
import tempfile
from functools import cached_property
from pathlib import Path

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.program.runtime import RuntimeProcess


class RealRuntime:
    """Gives the outputs of each call. It takes bytes, a `Lowered` or an ExecutorchProgramManager."""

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
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.pte")
            if isinstance(program, bytes):
                path.write_bytes(program)
            else:
                program.save(str(path))
            if isinstance(program, ExecutorchProgramManager):
                program.write_tensor_data_to_file(scratch)
            return self._process.run(path, calls, *Path(scratch).glob("*.ptd"))
