"""Arithmetic on sizes. It runs on the host, when an input's shape changes."""

import operator

from ptekit.backends.vulkan.graph import Tensor
from ptekit.backends.vulkan.kernels.kernel import Kind, kernel, require_axis
from ptekit.exir_ext.graph.sizes import Size

MEASURE = "sym_size.int"


@kernel(MEASURE, Kind.MEASURED, Kind.INT)
def size(x: Tensor, axis: int) -> Size:
    require_axis(x, axis)
    return x.shape[axis]


for _operation in (operator.add, operator.sub, operator.mul, operator.floordiv):
    kernel(_operation.__name__, Kind.SIZE, Kind.SIZE)(_operation)
