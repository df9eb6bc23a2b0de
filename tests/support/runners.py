"""Two ways to run a Vulkan or demo program: simulated, and on ExecuTorch's real runtime."""

import os
from contextlib import contextmanager

import pytest

from ptekit.backends import demo, vulkan
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.tests.support import ledger
from ptekit.tests.support.real_runtime import RealRuntime
from ptekit.tests.support.vulkan_drivers import assert_all_agree


def simulate(buffer, calls, method="forward"):
    """Makes the calls in order on one simulated method, and returns the outputs of each."""
    loaded = _simulated(buffer, method)
    return [loaded(*inputs) for inputs in calls]


def _simulated(buffer, method):
    ledger.assert_tried(buffer)
    runners = {backend.delegate_id: backend.run_payload for backend in (demo.BACKEND, vulkan.BACKEND)}
    return SimulatedMethod(buffer, runners, method)


@contextmanager
def loaded_on(run, buffer, method="forward"):
    """Yields a function that makes one call on the runner `run`. A refused call raises CallRejected."""
    if run is simulate:
        yield _simulated(buffer, method)
        return
    runtime = real_runtime if run is cross_checked_runtime else run
    with runtime.loaded(buffer, method) as call:
        yield call
    if run is cross_checked_runtime:
        ledger.has_run(buffer)


class CrossCheckedRuntime:
    """The real runtime, with its outputs checked against those of every other installed driver variant."""

    def __call__(self, program, calls, method="forward"):
        return self.methods(program, [(method, inputs) for inputs in calls])

    def methods(self, program, calls):
        outputs = real_runtime.methods(program, calls)
        assert_all_agree(program, calls, outputs)
        ledger.has_run(program)
        return outputs


real_runtime = RealRuntime(vulkan.BACKEND.find_runtime)
cross_checked_runtime = CrossCheckedRuntime()
HAS_VULKAN_RUNTIME = bool(os.environ.get("PTEKIT_VULKAN_RUNTIME"))
needs_vulkan_runtime = pytest.mark.skipif(not HAS_VULKAN_RUNTIME, reason="PTEKIT_VULKAN_RUNTIME is not set")

# Runs a test on the interpreter, and again on the real runtime if there is one.
on_each_runner = pytest.mark.parametrize(
    "run",
    [
        pytest.param(simulate, id="interpreter"),
        pytest.param(
            cross_checked_runtime, id="runtime", marks=[needs_vulkan_runtime, pytest.mark.real_vulkan]
        ),
    ],
)
