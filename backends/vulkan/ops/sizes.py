"""Dynamic sizes."""

import operator
from typing import Any

from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Dynamic, Size


@lowers(aten.sym_size.int)
def measure(graph: Builder, *_: object, size: Dynamic) -> Dynamic:
    # Refuses a size that no tensor has. The call is dropped again if nothing needs it.
    graph.at_run_time(size)
    return size


@lowers(operator.add, operator.sub, operator.mul, operator.floordiv)
def arithmetic(graph: Builder, left: Size, right: Size, *, op: Any, size: Dynamic) -> Dynamic:
    graph.compute_size(op.__name__, left, right, size)
    return size
