"""The flows from an ExportedProgram to a Vulkan `.pte`. Each returns the bytes and the report."""

import pytest
from executorch.exir import to_edge, to_edge_transform_and_lower

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner


def by_lower(program, **options):
    lowered = ptekit.lower(program, options=options)
    return lowered.buffer, lowered.report


def by_transform_and_lower(program, **options):
    partitioner = VulkanPartitioner(options)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    return edge.to_executorch().buffer, partitioner.report


def by_to_backend(program, **options):
    partitioner = VulkanPartitioner(options)
    return to_edge(program).to_backend(partitioner).to_executorch().buffer, partitioner.report


FLOWS = (by_lower, by_transform_and_lower, by_to_backend)
through_each_flow = pytest.mark.parametrize("flow", FLOWS)
