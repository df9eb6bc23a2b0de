"""The patches that let Triton's interpreter run Inductor's kernels, and PyTorch take results with no GPU.

They are applied only in the simulator's own child process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils.dlpack import DLDeviceType, from_dlpack
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ptekit.backends.cuda.simulator.libdevice import Libdevice
from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.program.dlpack import tensor_header

_BUILDER = "triton.runtime.interpreter:InterpreterBuilder"
_SEMANTIC = "triton.language.semantic:TritonSemantic"
_BFLOAT16_AS_BITS = "The interpreter stores bfloat16 as integers, and would compute on the bits."
_UNCHECKED_ACCESS = (
    "An access outside an allocation would go unnoticed. On a GPU it faults or hits a neighbour."
)
_NEEDS_DRIVER = "ExecuTorch's Python bindings call it for tensors on the device, and it needs a real driver."

BINARY_OP = Patch(
    f"{_BUILDER}.binary_op",
    reason=f"{_BFLOAT16_AS_BITS} It also gives comparisons the wrong dtype.",
    reviewed="ca085f65855c",
)
CAST = Patch(f"{_BUILDER}.cast_impl", reason=_BFLOAT16_AS_BITS, reviewed="b221bbb79664")
FLOAT_CAST = Patch(f"{_BUILDER}.create_fp_to_fp", reason=_BFLOAT16_AS_BITS, reviewed="c7c60f44488e")
DOT = Patch(f"{_BUILDER}.create_dot", reason=_BFLOAT16_AS_BITS, reviewed="7d5da68ca4b3")
LOAD = Patch(f"{_BUILDER}.create_masked_load", reason=_UNCHECKED_ACCESS, reviewed="b80d0b6693a5")
STORE = Patch(f"{_BUILDER}.create_masked_store", reason=_UNCHECKED_ACCESS, reviewed="1d5e501bd65a")
DEVICE_ASSERT = Patch(
    f"{_SEMANTIC}.device_assert",
    reason="The interpreter skips assertions. On a GPU, one that fails ends the process's CUDA context.",
    reviewed="361fee059259",
)
OVERFLOW_CHECK = Patch(
    f"{_SEMANTIC}.binary_op_sanitize_overflow_impl",
    reason="It asserts that no integer overflows, which the compiled kernels do not.",
    reviewed="bdd7f3e24aa6",
)
REDUCE = Patch(
    "triton.runtime.interpreter:ReduceOps.generic_reduce",
    reason="It reduces one element at a time, which is slow.",
    reviewed="982b63f20d16",
)
PREPARE_LANGUAGE = Patch(
    "triton.runtime.interpreter:_patch_lang",
    reason="It prepares `triton.language` again for each helper that a kernel calls, which is slow.",
    reviewed="e5beeba74ada",
)
HELPERS_LIBDEVICE = Patch(
    "torch._inductor.runtime.triton_helpers:libdevice",
    reason="The interpreter cannot call NVIDIA's math library.",
    reviewed="8b01f9e74334",
)
FROM_DLPACK = Patch("torch:from_dlpack", reason=_NEEDS_DRIVER, reviewed="9079d1714f87")
SYNCHRONIZE = Patch("torch.cuda:synchronize", reason=_NEEDS_DRIVER, reviewed="7055e6143ffe")
DEVICE_GUARD = Patch("torch.cuda:device", reason=_NEEDS_DRIVER, reviewed="892054019b06")


@contextmanager
def simulation_patched(is_allocated: Callable[[int, int], bool]) -> Iterator[None]:
    """Applies all of this module's patches.

    Args:
        is_allocated: says whether the addresses from a start up to an end lie in one device allocation.
    """
    # This module defines Triton helpers, which it cannot do once the interpreter has taken over the language.
    import_module("torch._inductor.runtime.triton_heuristics")
    # The interpreter prepares the language as a function's module names it: `tl` here, and `core` in Triton.
    for function in (_to_bfloat16, tl.cdiv.fn):
        interpreter._patch_lang(function)
    with (
        _bfloat16_arithmetic(),
        _bounds_checks(is_allocated),
        DEVICE_ASSERT.applied(_device_assert),
        OVERFLOW_CHECK.applied(lambda *_: None),
        REDUCE.applied(_tree_reduce),
        PREPARE_LANGUAGE.applied(lambda _: interpreter._LangPatchScope()),
        HELPERS_LIBDEVICE.applied(Libdevice()),
        FROM_DLPACK.applied(_from_dlpack_on_host),
        SYNCHRONIZE.applied(lambda *_: None),
        DEVICE_GUARD.applied(lambda *_: nullcontext()),
    ):
        yield


@contextmanager
def _bfloat16_arithmetic() -> Iterator[None]:
    """Makes the interpreter compute on bfloat16 by way of float32."""
    original_binary_op = BINARY_OP.original()
    original_cast = CAST.original()
    original_dot = DOT.original()

    def binary_op(builder: Any, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        result = original_binary_op(builder, _upcast_bfloat16(left), _upcast_bfloat16(right), op)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _to_bfloat16(result) if left.dtype.scalar == tl.bfloat16 else result

    def cast(builder: Any, source: TensorHandle, dtype: tl.dtype, *_: Any) -> TensorHandle:
        if dtype.scalar == tl.bfloat16:
            return _to_bfloat16(original_cast(builder, _upcast_bfloat16(source), tl.float32))
        return original_cast(builder, _upcast_bfloat16(source), dtype)

    def dot(builder: Any, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        return original_dot(builder, _upcast_bfloat16(left), _upcast_bfloat16(right), *rest)

    with BINARY_OP.applied(binary_op), CAST.applied(cast), FLOAT_CAST.applied(cast), DOT.applied(dot):
        yield


def _upcast_bfloat16(handle: TensorHandle) -> TensorHandle:
    """Converts bfloat16 to float32, whose upper 16 bits it is. Returns any other dtype as it is."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(handle: TensorHandle) -> TensorHandle:
    return TensorHandle(torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


@contextmanager
def _bounds_checks(is_allocated: Callable[[int, int], bool]) -> Iterator[None]:
    """Makes each load and store raise an IndexError if it leaves its allocation."""
    original_load = LOAD.original()
    original_store = STORE.original()

    def check(pointers: TensorHandle, mask: TensorHandle) -> None:
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        if active.size and not is_allocated(int(active.min()), int(active.max()) + itemsize):
            raise IndexError("a kernel reached outside the device memory that it was given on its GPU")

    def load(builder: Any, pointers: TensorHandle, mask: TensorHandle, *rest: Any) -> TensorHandle:
        check(pointers, mask)
        return original_load(builder, pointers, mask, *rest)

    def store(
        builder: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        check(pointers, mask)
        return original_store(builder, pointers, value, mask, *rest)

    with LOAD.applied(load), STORE.applied(store):
        yield


def _device_assert(_: Any, condition: tl.tensor, message: str, mask: tl.tensor | None) -> None:
    is_checked = True if mask is None else mask.handle.data
    if np.logical_and(is_checked, np.logical_not(condition.handle.data)).any():
        raise AssertionError(f"a device assertion would end the CUDA context: {message}")


def _tree_reduce(reduction: Any, inputs: Any) -> list[tl.tensor]:
    """Combines the even elements with the odd until one is left. Every extent in Triton is a power of two."""
    rank = inputs[0].handle.data.ndim
    inputs, axis = reduction.unravel(inputs, reduction.axis)

    def every_other(tensor: tl.tensor, start: int) -> tl.tensor:
        index = (slice(None),) * axis + (slice(start, None, 2),)
        return reduction.to_tensor(tensor.handle.data[index], tensor.dtype)

    while inputs[0].handle.data.shape[axis] > 1:
        evens = [every_other(tensor, 0) for tensor in inputs]
        odds = [every_other(tensor, 1) for tensor in inputs]
        combined = reduction.combine_fn(*evens, *odds)
        inputs = (combined,) if isinstance(combined, tl.tensor) else combined

    results = []
    for tensor in inputs:
        data = tensor.handle.data
        if not reduction.keep_dims:
            data = data.squeeze(axis)
        elif reduction.axis is None:
            data = data.reshape([1] * rank)
        results.append(reduction.to_tensor(data, tensor.dtype))
    return results


def _from_dlpack_on_host(capsule: Any) -> torch.Tensor:
    """Imports a simulated device tensor as the host memory that it really is."""
    labels = tensor_header(capsule)
    labels.device_type = DLDeviceType.kDLCPU
    labels.device_index = 0
    return from_dlpack(capsule)
