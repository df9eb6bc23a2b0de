"""What Triton's interpreter lacks, or gets wrong, for Inductor's kernels."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

# Where libdevice's name is not that of the function in torch.special or torch.
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "div_rn": operator.truediv,
    "fast_tanhf": torch.tanh,
    "fma": lambda x, y, z: (x.double() * y + z).to(z.dtype),
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "llrint": lambda x: x.round().long(),
    "mul_rn": operator.mul,
    "nearbyint": torch.round,
}


class Libdevice:
    """The interpreter cannot call NVIDIA's math library."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = _LIBDEVICE.get(name) or getattr(torch.special, name, None) or getattr(torch, name)

        def call(*arguments: Any) -> Any:
            values = [
                torch.tensor(each.handle.data) if isinstance(each, tl.tensor) else each for each in arguments
            ]
            result = function(*values).numpy()
            dtype = tl.int1 if result.dtype == bool else getattr(tl, result.dtype.name)
            is_block = any(isinstance(each, tl.tensor) and each.type.is_block() for each in arguments)
            return tl.tensor(
                TensorHandle(result, dtype), tl.block_type(dtype, [*result.shape]) if is_block else dtype
            )

        return call


def overrides(is_allocated: Callable[[int, int], bool]) -> dict[str, Any]:
    builder: Any = interpreter.InterpreterBuilder
    binary_op, cast, dot = builder.binary_op, builder.cast_impl, builder.create_dot
    load, store = builder.create_masked_load, builder.create_masked_store

    def corrected_binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary_op(self, _widened(left), _widened(right), op)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result) if left.dtype.scalar == tl.bfloat16 else result

    def corrected_cast(self: Any, source: Any, kind: Any, *_: Any) -> Any:
        if kind.scalar == tl.bfloat16:
            return _narrowed(cast(self, _widened(source), tl.float32))
        return cast(self, _widened(source), kind)

    def checked(pointers: Any, mask: Any) -> Any:
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        if active.size and not is_allocated(int(active.min()), int(active.max()) + size):
            raise IndexError("a kernel reached outside the device memory that it was given on its GPU")
        return pointers

    # Once and for all: for functions that see the language as `tl`, and for those that see it as `core`.
    for function in (_narrowed, tl.cdiv.fn):
        interpreter._patch_lang(function)
    prefix = "triton.runtime.interpreter:InterpreterBuilder"
    return {
        # It keeps bfloat16 as integers, and computes on the bits. And it mistypes comparisons.
        f"{prefix}.binary_op": corrected_binary_op,
        f"{prefix}.cast_impl": corrected_cast,
        f"{prefix}.create_fp_to_fp": corrected_cast,
        f"{prefix}.create_dot": lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest),
        # A GPU would fault, or silently read a neighbour.
        f"{prefix}.create_masked_load": lambda self, at, mask, *rest: load(
            self, checked(at, mask), mask, *rest
        ),
        f"{prefix}.create_masked_store": (
            lambda self, at, value, mask, *rest: store(self, checked(at, mask), value, mask, *rest)
        ),
        # For speed: it reduces element by element, and prepares the language again for each helper called.
        "triton.runtime.interpreter:ReduceOps.generic_reduce": _reduce_by_halves,
        "triton.runtime.interpreter:_patch_lang": lambda _: interpreter._LangPatchScope(),
        "torch._inductor.runtime.triton_helpers:libdevice": Libdevice(),
        "torch._inductor.runtime.triton_helpers:set_driver_to_gpu": lambda: None,
    }


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle: Any) -> Any:
    return TensorHandle(torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _reduce_by_halves(self: Any, inputs: Any) -> list[Any]:
    """Every extent in Triton is a power of two."""
    rank = inputs[0].handle.data.ndim
    inputs, axis = self.unravel(inputs, self.axis)
    while inputs[0].handle.data.shape[axis] > 1:
        halves = [
            self.to_tensor(each.handle.data[(slice(None),) * axis + (slice(start, None, 2),)], each.dtype)
            for start in (0, 1)
            for each in inputs
        ]
        combined = self.combine_fn(*halves)
        inputs = (combined,) if isinstance(combined, tl.tensor) else combined
    results = [each.handle.data if self.keep_dims else each.handle.data.squeeze(axis) for each in inputs]
    if self.keep_dims and self.axis is None:
        results = [result.reshape([1] * rank) for result in results]
    return [self.to_tensor(result, each.dtype) for result, each in zip(results, inputs, strict=True)]
