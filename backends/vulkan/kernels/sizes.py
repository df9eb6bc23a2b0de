"""Arithmetic on sizes. It runs on the host, when an input's shape changes."""

import operator
from collections.abc import Callable
from typing import Any

from ptekit.backends.vulkan.ir import Tensor
from ptekit.backends.vulkan.kernels.kernel import kernel, require_axis
from ptekit.backends.vulkan.kernels.parameter import INT, MEASURED, SIZE
from ptekit.exir_ext.graph.sizes import Size

MEASURE = "sym_size.int"


@kernel(MEASURE, {"x": MEASURED, "axis": INT}, reference=lambda x, axis: x.shape[axis])
def size(x: Tensor, axis: int) -> Size:
    require_axis(x, axis)
    return x.shape[axis]


def _register(operation: Callable[[Any, Any], Any]) -> None:
    def compute(left: Size, right: Size) -> Size:
        return operation(left, right)

    kernel(operation.__name__, {"left": SIZE, "right": SIZE}, reference=compute)(compute)


for _operation in (operator.add, operator.sub, operator.mul, operator.floordiv):
    _register(_operation)
