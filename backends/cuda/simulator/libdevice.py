"""Emulates libdevice, NVIDIA's math library, which Triton's interpreter cannot call."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

# Any other function of libdevice has the same name in `torch.special` or `torch`.
_EQUIVALENTS: dict[str, Callable[..., torch.Tensor]] = {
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
    """A replacement for the `libdevice` module, whose functions compute with PyTorch."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = _EQUIVALENTS.get(name) or getattr(torch.special, name, None) or getattr(torch, name)

        def call(*args: Any) -> tl.tensor:
            values = [torch.tensor(arg.handle.data) if isinstance(arg, tl.tensor) else arg for arg in args]
            result = function(*values).numpy()
            dtype = tl.int1 if result.dtype == bool else getattr(tl, result.dtype.name)
            is_block = any(isinstance(arg, tl.tensor) and arg.type.is_block() for arg in args)
            result_type = tl.block_type(dtype, list(result.shape)) if is_block else dtype
            return tl.tensor(TensorHandle(result, dtype), result_type)

        return call
