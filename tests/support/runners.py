"""Two ways to run a Vulkan or demo program: simulated, and on ExecuTorch's real runtime."""

import os

import pytest

from ptekit.backends import demo, vulkan
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.tests.support import ledger
from ptekit.tests.support.judges import assert_all_agree
from ptekit.tests.support.real_runtime import RealRuntime


def simulate(buffer, calls, method="forward"):
    """The outputs of each call, in order, on one loaded method."""
    ledger.assert_tried(buffer)
    runners = {backend.delegate_id: backend.run_payload for backend in (demo.BACKEND, vulkan.BACKEND)}
    loaded = SimulatedMethod(buffer, runners, method)
    return [loaded(*inputs) for inputs in calls]


class JudgedRuntime:
    """The real runtime, which must give the same answers as each other judge."""

    def __call__(self, program, calls, method="forward"):
        return self.methods(program, [(method, inputs) for inputs in calls])

    def methods(self, program, calls):
        outputs = real_runtime.methods(program, calls)
        assert_all_agree(program, calls, outputs)
        ledger.has_run(program)
        return outputs


real_runtime, judged_runtime = RealRuntime(vulkan.BACKEND.find_runtime), JudgedRuntime()
HAS_VULKAN_RUNTIME = bool(os.environ.get("PTEKIT_VULKAN_RUNTIME"))
needs_vulkan_runtime = pytest.mark.skipif(not HAS_VULKAN_RUNTIME, reason="PTEKIT_VULKAN_RUNTIME is not set")

# Runs a test on the interpreter, and again on the real runtime if there is one.
on_each_runner = pytest.mark.parametrize(
    "run",
    [
        pytest.param(simulate, id="interpreter"),
        pytest.param(judged_runtime, id="runtime", marks=[needs_vulkan_runtime, pytest.mark.real_vulkan]),
    ],
)
