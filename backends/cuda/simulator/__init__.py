"""Runs CUDA programs with no GPU, on the real runtime and library, a fake driver and Triton's interpreter."""

import ctypes
from dataclasses import replace
from pathlib import Path

from ptekit.backends.cuda.compiling.cache import cached
from ptekit.backends.cuda.compiling.toolchain import cuda_includes, require_toolchain
from ptekit.exir_ext.compilers import compiler_version, host_compiler, run
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.running import Runtime, Work
from ptekit.exir_ext.scratch import ScratchFolder

# The option of ExecuTorch's CUDA runtime that lists the methods to capture and replay.
CUDA_GRAPH_OPTION = "enable_cuda_graph_for_method"
# These were fitted to a linear layer, a convolution and a softmax, each simulated on one core.
_SECONDS_PER_ELEMENT = 8e-6
_SECONDS_PER_MULTIPLICATION = 2e-7


def find_runtime() -> Runtime:
    """Returns the runtime on this machine's GPU, or the simulator if there is no GPU."""
    if _has_gpu():
        return Runtime("CUDA on this machine's GPU", wait=f"{__name__}:wait_for_gpu")
    return simulator()


def wait_for_gpu() -> None:
    if status := ctypes.CDLL("libcudart.so.13").cudaDeviceSynchronize():
        raise PtekitError(f"the GPU failed with CUDA error {status}")


def simulator(sm: int | None = None) -> Runtime:
    """Returns a simulated GPU of architecture `sm`, or by default of the program's first target."""
    require_toolchain()
    environment = {"TRITON_INTERPRET": "1"}
    if sm:
        environment["PTEKIT_SIMULATED_SM"] = str(sm)
    return Runtime(
        "CUDA in the simulator (the real runtime, with kernels in Triton's interpreter)",
        preload=(cached("driver", compiler_version(host_compiler()), _build_driver),),
        environment=environment,
        prepare=f"{__name__}.launches:prepare",
        seconds_for=_estimated_seconds,
        take_launches=f"{__name__}.launches:take_launches",
    )


def with_cuda_graphs(runtime: Runtime, *method_names: str) -> Runtime:
    """Returns a runtime that captures the fourth call of each delegate with one of these `method_name`s."""
    return replace(runtime, options={"CudaBackend": {CUDA_GRAPH_OPTION: ",".join(method_names)}})


def _estimated_seconds(work: Work) -> float:
    return work.elements * _SECONDS_PER_ELEMENT + work.multiplications * _SECONDS_PER_MULTIPLICATION


def _has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def _build_driver() -> bytes:
    with ScratchFolder() as scratch:
        flags = ("-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", *cuda_includes())
        flags += ("-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic")
        run(host_compiler(), *flags, Path(__file__).with_name("driver.cpp"), "-o", scratch / "driver.so")
        return (scratch / "driver.so").read_bytes()
