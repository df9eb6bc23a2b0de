"""Runs each launch that reaches the fake driver in Triton's interpreter, in the simulator's process."""

import ast
import ctypes
import itertools
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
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
from ptekit.backends.cuda.simulator.limits import (
    LaunchShape,
    require_aligned,
    require_launchable,
    shared_bytes_per_block,
)
from ptekit.backends.cuda.simulator.patches import simulation_patched
from ptekit.exir_ext.errors import first_line
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.running import Launch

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


@dataclass(frozen=True)
class _BoundKernel:
    """A kernel with the grid and the arguments that it had when the host code launched it."""

    kernel: KernelInfo
    function: Any
    grid: tuple[int, ...]
    # Each is an array of one element.
    arguments: dict[str, np.ndarray]


# The launches that the driver can ask to run, by ticket. No ticket is 0.
_bound: dict[int, _BoundKernel] = {}
_tickets = itertools.count(1)
_finished: list[Launch] = []


def prepare(program: Path) -> None:
    """Connects the fake driver to the interpreter, as a GPU that `program` was compiled for."""
    sm = int(os.environ.get("PTEKIT_SIMULATED_SM") or _first_target(program))
    _driver().ptekit_configure(_read_launch, _run_launch, sm, shared_bytes_per_block(sm))


def take_launches() -> list[Launch]:
    """Returns the launches that have run since this function was last called."""
    launches = _finished.copy()
    _finished.clear()
    return launches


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
    ctypes.c_long,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.POINTER(LaunchShape),
    ctypes.POINTER(ctypes.c_void_p),
)
def _read_launch(manifest: bytes, symbol: bytes, shape: Any, addresses: Any) -> int:
    """Checks a launch of the kernel whose fat binary has `symbol`, and copies its arguments.

    Returns the launch's ticket, or 0 for a failure, since no exception can cross C++.
    """
    try:
        kernel, function = _load(manifest, symbol.decode())
        require_launchable(kernel, shape.contents)
        arguments = {
            name: _read_argument(triton_type, addresses[index])
            for index, (name, triton_type) in enumerate(kernel.parameters.items())
        }
        require_aligned(kernel, {name: value.item() for name, value in arguments.items()})
    except Exception as error:
        _log_failure(symbol.decode(), error)
        return 0
    ticket = next(_tickets)
    _bound[ticket] = _BoundKernel(kernel, function, tuple(shape.contents.grid), arguments)
    return ticket


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_long, ctypes.c_bool)  # type: ignore[untyped-decorator]
def _run_launch(ticket: int, is_captured: bool) -> bool:
    """Runs a launch, and says whether it succeeded. A captured launch is kept for the next replay."""
    bound = _bound[ticket] if is_captured else _bound.pop(ticket)
    kernel = bound.kernel
    _finished.append(Launch(kernel.name, bound.grid, is_replayed=is_captured))
    try:
        arguments = {
            name: _as_tensor(triton_type, bound.arguments[name])
            for name, triton_type in kernel.parameters.items()
        }
        with np.errstate(all="ignore"):
            bound.function[bound.grid](**kernel.constants, **arguments)
    except Exception as error:
        _log_failure(kernel.symbol, error)
        return False
    return True


def _log_failure(symbol: str, error: Exception) -> None:
    print(f"simulated kernel {symbol} failed: {first_line(error)}", file=sys.stderr, flush=True)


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


def _read_argument(triton_type: str, address: int) -> np.ndarray:
    is_pointer = triton_type.startswith("*")
    dtype = np.dtype(np.uint64 if is_pointer else _SCALAR_DTYPES[triton_type])
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)


def _as_tensor(triton_type: str, value: np.ndarray) -> tl.tensor:
    dtype = tl.str_to_ty(triton_type, None)
    return tl.tensor(TensorHandle(value.copy(), dtype), dtype)
