"""Two ways to run a Vulkan or demo program: simulated, and on ExecuTorch's real runtime."""

import os

import pytest

from ptekit.backends import demo, vulkan
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.tests.support import ledger
from ptekit.tests.support.real_runtime import RealRuntime


def simulate(buffer, calls, method="forward"):
    """The outputs of each call, in order, on one loaded method."""
    ledger.assert_tried(buffer)
    runners = {backend.delegate_id: backend.run_payload for backend in (demo.BACKEND, vulkan.BACKEND)}
    loaded = SimulatedMethod(buffer, runners, method)
    return [loaded(*inputs) for inputs in calls]


class VulkanRuntime(RealRuntime):
    def methods(self, program, calls):
        outputs = super().methods(program, calls)
        ledger.has_run(program)
        return outputs


real_runtime = VulkanRuntime(vulkan.BACKEND.find_runtime)
HAS_VULKAN_RUNTIME = bool(os.environ.get("PTEKIT_VULKAN_RUNTIME"))
needs_vulkan_runtime = pytest.mark.skipif(not HAS_VULKAN_RUNTIME, reason="PTEKIT_VULKAN_RUNTIME is not set")

# Runs a test on the interpreter, and again on the real runtime if there is one.
on_each_runner = pytest.mark.parametrize(
    "run",
    [
        pytest.param(simulate, id="interpreter"),
        pytest.param(real_runtime, id="runtime", marks=[needs_vulkan_runtime, pytest.mark.real_vulkan]),
    ],
)
