"""Runs a CUDA program on ExecuTorch's runtime, over the simulated driver."""

import tempfile

from ptekit.backends.cuda.simulator import simulator
from ptekit.tests.support.processes import python
from ptekit.tests.support.real_runtime import RealRuntime

cuda_simulator = RealRuntime(simulator)


def simulated_check(bundle, *flags, sm=80):
    """Runs a bundle's runner over the simulated driver, and returns the finished process."""
    with tempfile.NamedTemporaryFile(suffix=".so") as driver:
        driver.write(simulator().preload[0])
        driver.flush()
        return python("-m", "ptekit.tests.support.simulated_check", driver.name, str(bundle), str(sm), *flags)
