"""In the simulator's process: runs each launch that reaches the stand-in driver."""

import ast
import ctypes
import os
import sys
from contextlib import ExitStack, nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils.dlpack import DLDeviceType, from_dlpack
from triton.runtime.interpreter import TensorHandle

from ptekit.backends.cuda.library import Kernel, Manifest, load_source
from ptekit.backends.cuda.payload import Payload
from ptekit.backends.cuda.seams import override
from ptekit.backends.cuda.simulator.corrections import Libdevice, overrides
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.program.dlpack import labels_in
from ptekit.exir_ext.pte.files import PteFile

_LAUNCH_FAILED = 719
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_NUMBERS = {
    "i1": np.bool_,
    "u1": np.bool_,
    "i32": np.int32,
    "i64": np.int64,
    "fp32": np.float32,
    "fp64": np.float64,
}
_corrections = ExitStack()


def prepare(program: Path) -> None:
    _driver().ptekit_configure(_launch, int(os.environ.get("PTEKIT_SIMULATED_SM") or _first_target(program)))


def _first_target(program: Path) -> int:
    file = PteFile.open(program)
    delegates = (each for plan in file.program.execution_plan for each in plan.delegates)
    payloads = (Payload.parse(file.payload(each)) for each in delegates if each.id == "CudaBackend")
    return next((payload.variants[0].sm for payload in payloads), 0)


@cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.ptekit_is_allocated.argtypes, driver.ptekit_is_allocated.restype = (
        [ctypes.c_void_p] * 2,
        ctypes.c_bool,
    )
    # It defines helpers in Triton's language, which it cannot once the interpreter has taken that over.
    import_module("torch._inductor.runtime.triton_heuristics")
    for name, replacement in overrides(driver.ptekit_is_allocated).items():
        _corrections.enter_context(override(name, replacement))
    _corrections.enter_context(override("torch:from_dlpack", _result_on_host))
    _corrections.enter_context(override("torch.cuda:synchronize", lambda *_: None))
    _corrections.enter_context(override("torch.cuda:device", lambda *_: nullcontext()))
    return driver


def _result_on_host(capsule: Any) -> torch.Tensor:
    """Hands PyTorch a result as the host memory that it is here. PyTorch would want a real driver."""
    labels = labels_in(capsule)
    labels.device_type, labels.device_index = DLDeviceType.kDLCPU, 0
    return from_dlpack(capsule)


@ctypes.CFUNCTYPE(  # type: ignore[untyped-decorator]
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.POINTER(ctypes.c_void_p),
)
def _launch(manifest: bytes, name: bytes, shape: Any, addresses: Any) -> int:
    """`name` is that of the kernel's image. An exception cannot pass through the runtime."""
    try:
        kernel, function = _load(manifest, name.decode())
        *grid, threads, shared = shape[:5]
        if (threads, shared) != (32 * kernel.warps, kernel.shared_bytes):
            raise PtekitError(f"it was not compiled for {threads} threads and {shared} shared bytes")
        if not all(0 < extent <= limit for extent, limit in zip(grid, _LARGEST_GRID, strict=True)):
            raise PtekitError(f"no GPU takes the grid {grid}")
        given = {
            arg: _argument(kind, addresses[index])
            for index, (arg, kind) in enumerate(kernel.parameters.items())
        }
        with np.errstate(all="ignore"):
            function[tuple(grid)](**kernel.constants, **given)
    except Exception as error:
        print(f"simulated kernel {name.decode()} failed: {first_line(error)}", file=sys.stderr, flush=True)
        return _LAUNCH_FAILED
    return 0


@cache
def _load(manifest: bytes, name: str) -> tuple[Kernel, Any]:
    kernel = next(kernel for kernel in Manifest.from_json(manifest).kernels if kernel.symbol == name)
    module = ast.parse(kernel.source)
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef):
            # Only `triton.jit` stays. The one above it would tune for a GPU.
            statement.decorator_list = statement.decorator_list[-1:]
    loaded: Any = load_source(f"{name}_{id(kernel)}", ast.unparse(module) + "\n")
    loaded.libdevice = Libdevice()
    return kernel, getattr(loaded, kernel.function)


def _argument(kind: str, address: int) -> Any:
    number = np.dtype(np.uint64 if kind.startswith("*") else _NUMBERS[kind])
    value = np.frombuffer(ctypes.string_at(address, number.itemsize), number).copy()
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(value, dtype), dtype)
