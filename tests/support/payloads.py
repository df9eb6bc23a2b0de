"""Looks inside a `.pte`."""

from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.payload.deserialize import deserialize
from ptekit.exir_ext.executorch_internals import named_blobs, parse_pte


def vulkan_graphs(buffer):
    file = parse_pte(buffer)
    return [
        deserialize(entry.data, named_blobs(file.named_data)) for entry in file.program.backend_delegate_data
    ]


def gpu_calls(graph):
    """The names of the calls that each inference makes."""
    return [call.name for call in graph.calls if call.name != PREPACK]


def cpu_kernels(buffer):
    return [op.name for plan in parse_pte(buffer).program.execution_plan for op in plan.operators]
