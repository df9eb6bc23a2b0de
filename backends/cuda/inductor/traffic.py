"""Counts the memory traffic of the graph that Inductor is compiling. Its own count leaves out weights."""

from collections import Counter
from typing import Any


def moved_bytes() -> int:
    """Returns the bytes that all launches read and write, at the example's sizes."""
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
        if size := access.numbytes_hint():
            touched[access.name] = min(touched[access.name] + size, buffer_bytes(access.name))
    return touched.total()
