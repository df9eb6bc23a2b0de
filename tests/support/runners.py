"""Two ways to run a `.pte`: simulated, and on ExecuTorch's real runtime."""

import atexit
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from ptekit.backends import demo, vulkan
from ptekit.exir_ext.program.simulator import SimulatedMethod


def simulate(buffer, calls, method="forward"):
    """The outputs of each call, in order, on one loaded method."""
    runners = {backend.delegate_id: backend.run_payload for backend in (demo.BACKEND, vulkan.BACKEND)}
    loaded = SimulatedMethod(buffer, runners, method)
    return [loaded(*inputs) for inputs in calls]


class RealRuntime:
    """Like `simulate`, in a child process, since the Vulkan runtime aborts on a bad graph."""

    def __init__(self):
        self._worker = None
        atexit.register(self._stop)

    def __call__(self, buffer, calls, method="forward"):
        if self._worker is None:
            command = [sys.executable, Path(__file__).with_name("runtime_worker.py")]
            self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pickle.dump((buffer, method, [list(inputs) for inputs in calls]), self._worker.stdin)
        self._worker.stdin.flush()
        try:
            reply = pickle.load(self._worker.stdout)
        except EOFError:
            raise RuntimeError(f"the runtime died with status {self._stop()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _stop(self):
        worker, self._worker = self._worker, None
        if worker:
            worker.communicate()
            return worker.returncode
        return None


real_runtime = RealRuntime()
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
