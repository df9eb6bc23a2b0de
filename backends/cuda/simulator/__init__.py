"""Runs CUDA programs with no GPU: the real runtime and library, a stand-in driver, Triton's interpreter."""

import ctypes
from pathlib import Path

from ptekit.backends.cuda.cache import cached
from ptekit.backends.cuda.toolchain import (
    compiler_version,
    cuda_includes,
    host_compiler,
    require_toolchain,
    run,
)
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.running import Runtime, Work
from ptekit.exir_ext.scratch import ScratchFolder


def find_runtime() -> Runtime:
    return (
        Runtime("CUDA on this machine's GPU", wait=f"{__name__}:wait_for_gpu") if _has_gpu() else simulator()
    )


def wait_for_gpu() -> None:
    if status := ctypes.CDLL("libcudart.so.13").cudaDeviceSynchronize():
        raise PtekitError(f"the GPU failed with CUDA error {status}")


def simulator(sm: int | None = None) -> Runtime:
    """As a GPU of that architecture, or else of one that the program is for."""
    require_toolchain()
    return Runtime(
        "CUDA in the simulator (the real runtime, with kernels in Triton's interpreter)",
        preload=(cached("driver", compiler_version(host_compiler()), _build_driver),),
        environment={"TRITON_INTERPRET": "1"} | ({"PTEKIT_SIMULATED_SM": str(sm)} if sm else {}),
        prepare="ptekit.backends.cuda.simulator.launches:prepare",
        seconds_for=_seconds_for,
    )


def _seconds_for(work: Work) -> float:
    """Fitted to a linear layer, a convolution and a softmax, each timed on one core."""
    return work.elements * 8e-6 + work.multiplications * 2e-7


def _has_gpu() -> bool:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def _build_driver() -> bytes:
    with ScratchFolder() as scratch:
        flags = ("-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *cuda_includes())
        run(host_compiler(), *flags, Path(__file__).with_name("driver.cpp"), "-o", scratch / "driver.so")
        return (scratch / "driver.so").read_bytes()
