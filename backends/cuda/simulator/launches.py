"""Runs each launch that reaches the fake driver in Triton's interpreter, in the simulator's process."""

import ast
import ctypes
import os
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ptekit.backends.cuda.compiling.kernel_module import load_kernel_module
from ptekit.backends.cuda.payload.format import Payload
from ptekit.backends.cuda.payload.manifest import KernelInfo, Manifest
from ptekit.backends.cuda.simulator.libdevice import Libdevice
from ptekit.backends.cuda.simulator.patches import simulation_patched
from ptekit.backends.cuda.targets import WARP_SIZE
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.pte.files import PteFile

_CUDA_SUCCESS = 0
_CUDA_ERROR_LAUNCH_FAILED = 719
_MAX_GRID = (2**31 - 1, 65535, 65535)
# NumPy's dtype for each of Triton's scalar types.
_SCALAR_DTYPES = {
    "i1": np.bool_,
    "u1": np.bool_,
    "i32": np.int32,
    "i64": np.int64,
    "fp32": np.float32,
    "fp64": np.float64,
}
# This keeps the patches applied until the process ends.
_patches = ExitStack()


def prepare(program: Path) -> None:
    """Connects the fake driver to the interpreter, as a GPU that `program` was compiled for."""
    _driver().ptekit_configure(_launch, int(os.environ.get("PTEKIT_SIMULATED_SM") or _first_target(program)))


def _first_target(program: Path) -> int:
    """Returns the SM of the file's first CUDA library, or 0 if it has none."""
    file = PteFile.open(program)
    for plan in file.program.execution_plan:
        for delegate in plan.delegates:
            if delegate.id == "CudaBackend":
                return Payload.parse(file.payload(delegate)).variants[0].sm
    return 0


@cache
def _driver() -> ctypes.CDLL:
    """Returns the fake driver, which is already loaded, and applies the simulator's patches once."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.ptekit_is_allocated.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    driver.ptekit_is_allocated.restype = ctypes.c_bool
    _patches.enter_context(simulation_patched(driver.ptekit_is_allocated))
    return driver


@ctypes.CFUNCTYPE(  # type: ignore[untyped-decorator]
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.POINTER(ctypes.c_void_p),
)
def _launch(manifest: bytes, symbol: bytes, dimensions: Any, addresses: Any) -> int:
    """Runs the kernel whose fat binary has `symbol`. Returns a status, since no exception can cross C++."""
    try:
        kernel, function = _load(manifest, symbol.decode())
        *grid, threads, shared_bytes = dimensions[:5]
        if threads != WARP_SIZE * kernel.warps or shared_bytes != kernel.shared_bytes:
            raise PtekitError(f"it was not compiled for {threads} threads and {shared_bytes} shared bytes")
        if not all(0 < extent <= limit for extent, limit in zip(grid, _MAX_GRID, strict=True)):
            raise PtekitError(f"no GPU takes the grid {grid}")
        arguments = {
            name: _read_argument(triton_type, addresses[index])
            for index, (name, triton_type) in enumerate(kernel.parameters.items())
        }
        with np.errstate(all="ignore"):
            function[tuple(grid)](**kernel.constants, **arguments)
    except Exception as error:
        print(f"simulated kernel {symbol.decode()} failed: {first_line(error)}", file=sys.stderr, flush=True)
        return _CUDA_ERROR_LAUNCH_FAILED
    return _CUDA_SUCCESS


@cache
def _load(manifest: bytes, symbol: str) -> tuple[KernelInfo, Any]:
    """Returns a kernel's entry in the manifest, and its function for the interpreter."""
    from torch._inductor.runtime.triton_helpers import skip_gpu_driver_setup

    kernel = next(kernel for kernel in Manifest.from_json(manifest).kernels if kernel.symbol == symbol)
    tree = ast.parse(kernel.source)
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            # Only `triton.jit` stays. The decorator above it would autotune on a GPU.
            statement.decorator_list = statement.decorator_list[-1:]
    with skip_gpu_driver_setup():
        module: Any = load_kernel_module(f"{symbol}_{id(kernel)}", ast.unparse(tree) + "\n")
    module.libdevice = Libdevice()
    return kernel, getattr(module, kernel.function)


def _read_argument(triton_type: str, address: int) -> tl.tensor:
    is_pointer = triton_type.startswith("*")
    numpy_dtype = np.dtype(np.uint64 if is_pointer else _SCALAR_DTYPES[triton_type])
    value = np.frombuffer(ctypes.string_at(address, numpy_dtype.itemsize), numpy_dtype).copy()
    dtype = tl.str_to_ty(triton_type, None)
    return tl.tensor(TensorHandle(value, dtype), dtype)
