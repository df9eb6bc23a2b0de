"""Two ways to run a `.pte`: simulated, and on ExecuTorch's real runtime."""

import atexit
import os
import tempfile
from functools import cached_property
from pathlib import Path

import pytest
from executorch.exir import ExecutorchProgramManager

from ptekit.backends import demo, vulkan
from ptekit.backends.cuda.simulator import simulator
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.program.simulator import SimulatedMethod


def simulate(buffer, calls, method="forward"):
    """The outputs of each call, in order, on one loaded method."""
    runners = {backend.delegate_id: backend.run_payload for backend in (demo.BACKEND, vulkan.BACKEND)}
    loaded = SimulatedMethod(buffer, runners, method)
    return [loaded(*inputs) for inputs in calls]


class RealRuntime:
    """Like `simulate`, in ExecuTorch's runtime. It takes a `Lowered` or an ExecutorchProgramManager too."""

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


real_runtime = RealRuntime(vulkan.BACKEND.find_runtime)
cuda_simulator = RealRuntime(simulator)
HAS_VULKAN_RUNTIME = bool(os.environ.get("PTEKIT_VULKAN_RUNTIME"))
needs_vulkan_runtime = pytest.mark.skipif(not HAS_VULKAN_RUNTIME, reason="PTEKIT_VULKAN_RUNTIME is not set")

# Runs a test on the interpreter, and again on the real runtime if there is one.
on_each_runner = pytest.mark.parametrize(
    "run",
    [
        pytest.param(simulate, id="interpreter"),
        pytest.param(real_runtime, id="runtime", marks=needs_vulkan_runtime),
    ],
)
