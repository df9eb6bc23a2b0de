"""Runs a CUDA program on ExecuTorch's runtime, over the simulated driver."""

from ptekit.backends.cuda.simulator import simulator
from ptekit.tests.support.real_runtime import RealRuntime

cuda_simulator = RealRuntime(simulator)
