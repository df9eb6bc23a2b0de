"""Kernels that compute sizes. They run on the host, when an input's shape changes."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Tensor
from ptekit.backends.vulkan.kernels.kernel import kernel, require_axis
from ptekit.backends.vulkan.kernels.parameter import INT, MEASURED, SIZE
from ptekit.exir_ext.graph.sizes import Size
from ptekit.exir_ext.verdict import require

SYM_SIZE = "sym_size.int"
READ_SIZE = "et_vk.select_as_symint.default"


@kernel(SYM_SIZE, {"x": MEASURED, "axis": INT}, reference=lambda x, axis: x.shape[axis])
def size(x: Tensor, axis: int) -> Size:
    require_axis(x, axis)
    return x.shape[axis]


@kernel(READ_SIZE, {"x": MEASURED, "axis": INT, "index": INT}, reference=lambda x, axis, index: int(x[index]))
def element(x: Tensor, axis: int, **_: int) -> list[Size]:
    """Describes reading a size from a tensor's element. Shapes say nothing of the result.

    `x` must be an input, since it is read from the staging buffer on its way to the GPU.
    """
    require((x.rank, axis, x.dtype) == (1, 0, torch.int32), "it reads a vector of integers")
    return []


def _register(operation: Callable[[Any, Any], Any]) -> None:
    def compute(left: Size, right: Size) -> Size:
        return operation(left, right)

    kernel(operation.__name__, {"left": SIZE, "right": SIZE}, reference=compute)(compute)


for _operation in (operator.add, operator.sub, operator.mul, operator.floordiv):
    _register(_operation)
