"""Runs a CUDA program on ExecuTorch's runtime, over the simulated driver."""

import tempfile

from ptekit.backends.cuda.simulator import simulator, with_cuda_graphs
from ptekit.tests.support.processes import python
from ptekit.tests.support.real_runtime import RealRuntime

cuda_simulator = RealRuntime(simulator)
# This one captures the fourth call of a delegate whose `method_name` is "decode", and replays it from then
# on. If a capture fails, the runtime goes on without a graph, so a test must look at `Launch.is_replayed`.
capturing_simulator = RealRuntime(lambda: with_cuda_graphs(simulator(), "decode"))


def simulated_check(bundle, *flags, sm=80):
    """Runs a bundle's runner over the simulated driver, and returns the finished process."""
    with tempfile.NamedTemporaryFile(suffix=".so") as driver:
        driver.write(simulator().preload[0])
        driver.flush()
        return python("-m", "ptekit.tests.support.simulated_check", driver.name, str(bundle), str(sm), *flags)
