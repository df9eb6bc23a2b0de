"""Dynamic sizes. These rules take the size to compute, then the node's arguments."""

import operator

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.sizes import Dynamic, Size


@lowers(aten.sym_size.int)
def size(graph: Builder, result: Dynamic, *_: object) -> Dynamic:
    # Refuses a size that no tensor has. The call is dropped again if nothing needs it.
    graph.at_run_time(result)
    return result


@lowers(operator.add, operator.sub, operator.mul, operator.floordiv)
def arithmetic(graph: Builder, result: Dynamic, left: Size, right: Size) -> Dynamic:
    graph.compute_size(aten_op(graph.node).__name__, left, right, result)
    return result
