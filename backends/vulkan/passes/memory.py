"""Lets tensors that are never alive at the same time share an allocation."""

from collections import defaultdict
from itertools import accumulate

from ptekit.backends.vulkan.ir import Graph, Layout, State, Tensor
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_AND_READ_CACHE
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.sizes import SYM_SIZE
from ptekit.backends.vulkan.passes.allocation import Request, share_allocations
from ptekit.backends.vulkan.target import Target

# The indices of the first and the last call that access a tensor. Both are inclusive, so a call's operand and
# its result never share memory.
Lifetime = tuple[int, int]


def plan_memory(graph: Graph, _: Target) -> None:
    spans = lifetimes(graph)
    next_number = 0
    # A device may keep buffers and images in different kinds of memory.
    textures = [tensor for tensor in spans if tensor.layout is not Layout.BUFFER]
    buffers = [tensor for tensor in spans if tensor.layout is Layout.BUFFER]
    for tensors in (textures, buffers):
        numbers = share_allocations([Request(*spans[tensor], footprint(tensor)) for tensor in tensors])
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.memory = next_number + number
        next_number += max(numbers, default=-1) + 1
    # The fused attention kernel never accesses the caches that it is given, so they can share one allocation.
    for call in graph.calls:
        if call.name == UPDATE_AND_READ_CACHE:
            for cache in call.written_state():
                cache.memory = next_number


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """Returns the lifetime of each tensor apart from weights and state, which outlive every run.

    Inputs are uploaded before the first call, and outputs are read after the last.
    """
    spans = {value: (-1, -1) for value in graph.inputs if isinstance(value, Tensor)}

    def extend(value: object, time: int) -> None:
        if isinstance(value, Tensor) and value in spans:
            spans[value] = (spans[value][0], time)

    for time, call in enumerate(graph.calls):
        # Measuring a tensor does not read its memory.
        if call.name != SYM_SIZE:
            for operand in call.reads():
                extend(operand, time)
        if call.name != PREPACK:
            spans |= {result: (time, time) for result in call.tensor_results if not isinstance(result, State)}
    for value in graph.outputs:
        extend(value, len(graph.calls))
    return spans


def live_bytes(graph: Graph) -> list[int]:
    """Returns the bytes that are alive during each call, and then after the last call."""
    changes = [0] * (len(graph.calls) + 2)
    for tensor, (first, last) in lifetimes(graph).items():
        changes[max(first, 0)] += footprint(tensor)
        changes[last + 1] -= footprint(tensor)
    return list(accumulate(changes))[:-1]


def activation_bytes(graph: Graph) -> int:
    """Returns the bytes of the runtime's tensors and attention scores, without convolutions' scratch."""
    sizes: dict[Tensor | int, int] = defaultdict(int)
    for tensor in lifetimes(graph):
        allocation = tensor if tensor.memory is None else tensor.memory
        sizes[allocation] = max(sizes[allocation], footprint(tensor))
    scratch = 0
    for call in graph.calls:
        # A file from another exporter may call unknown kernels, or pass other arguments.
        kernel = KERNELS.get(call.name)
        if kernel and kernel.admits(call.args):
            scratch = max(scratch, kernel.scratch(**call.args))
    return sum(sizes.values()) + scratch
