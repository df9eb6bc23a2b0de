"""Counts the memory traffic of a library. Inductor's own count leaves out weights."""

from collections import Counter
from typing import Any

import sympy
from torch.fx import Node

from ptekit.backends.cuda.computation import Computation
from ptekit.exir_ext.decoder_operators import rows_at
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.graph.operators import aten, aten_op

_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor, rows_at)


def least_bytes(computation: Computation) -> int:
    """Returns the size of the state and of the weights, apart from tables that are only looked up in."""
    return sum(weight.meta["val"].nbytes for weight in computation.weights if _is_read_whole(weight))


def _is_read_whole(node: Node) -> bool:
    return any(
        _is_read_whole(user) if aten_op(user) is dequantize else aten_op(user) not in _LOOKUPS
        for user in node.users
    )


def moved_bytes() -> int:
    """Returns the bytes that the graph being compiled reads and writes, at the example's sizes."""
    from torch._inductor.virtualized import V

    return sum(_moved_by_launch(launch, V.graph) for launch in V.graph.scheduler.nodes)


def _moved_by_launch(launch: Any, graph: Any) -> int:
    from torch._inductor.ir import UserDefinedTritonKernel
    from torch._inductor.scheduler import NopKernelSchedulerNode

    def buffer_bytes(name: str) -> int:
        return graph.sizevars.optimization_hint(graph.get_numel(name)) * graph.get_dtype(name).itemsize

    if isinstance(launch, NopKernelSchedulerNode):
        return 0
    if isinstance(launch.node, UserDefinedTritonKernel):
        # Inductor cannot see inside a ptekit kernel, so each operand counts whole.
        operands: Any = launch.node.inputs
        return sum(buffer_bytes(name) for name in {operand.get_name() for operand in operands})
    touched = Counter[str]()
    for access in (*launch.read_writes.reads, *launch.read_writes.writes):
        if access.name in graph.removed_buffers:
            continue
        if size := _accessed_bytes(access, launch, graph):
            touched[access.name] = min(touched[access.name] + size, buffer_bytes(access.name))
    return touched.total()


def _accessed_bytes(access: Any, launch: Any, graph: Any) -> int:
    """Counts a lookup or a scatter by the elements that it visits. Inductor would count the whole tensor."""
    from torch._inductor.dependencies import MemoryDep

    if not isinstance(access, MemoryDep):
        # In a kernel that Inductor writes itself, this only orders a mutation after the tensor's other uses.
        return access.numbytes_hint() if launch.is_extern() or launch.is_template() else 0
    if not access.is_indirect():
        return access.numbytes_hint()
    return graph.sizevars.optimization_hint(sympy.prod(access.size)) * graph.get_dtype(access.name).itemsize
