"""Keeps int4 layers out of the work groups that an Adreno 840 gets wrong.

For several rows in float32, the runtime's kernel has groups of 8x8 at any size. For one row, and in float16,
it has other shaders. So this can only be settled once each call has its precision.
"""

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Weight
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, decoded_int4
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.steady import steady_linear
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Target

_NOTE = (
    "for Adreno 8xx its weight is stored in float32, since the int4 kernel is steady only for one row or in "
    "float16; untested on the device"
)


def avoid_unsteady_int4(graph: Graph, target: Target) -> None:
    builder = Builder(VulkanOptions(), target)
    for value in graph.inputs:
        builder.add_input(value)
    for call in graph.calls:
        if _is_unsteady(call):
            _replace(builder, call)
            graph.notes |= dict.fromkeys(call.debug_handles, _NOTE)
        else:
            builder.adopt(call)
    graph.calls = builder.graph.calls


def _is_unsteady(call: Call) -> bool:
    return (
        call.name == LINEAR_INT4 and call.args["x"].dtype == torch.float32 and call.args["x"].bounds[-2] > 1
    )


def _replace(builder: Builder, call: Call) -> None:
    """Appends calls, of which the last writes the old call's result."""
    builder.debug_handles = call.debug_handles
    weight = Weight.derive(decoded_int4, call.args["weight"], call.args["scales"])
    steady_linear(builder, call.args["x"], weight, call.args["bias"])
    builder.graph.calls[-1].results = call.results
    builder.learn_sizes(call.results[0])
