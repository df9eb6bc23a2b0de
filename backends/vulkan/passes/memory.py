"""Lets tensors that are never alive together share an allocation."""

from collections import defaultdict
from itertools import accumulate

from ptekit.backends.vulkan.ir import Graph, Layout, State, Tensor
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.sizes import MEASURE
from ptekit.backends.vulkan.kernels.state import UPDATE_AND_READ_CACHE
from ptekit.backends.vulkan.passes.allocation import Need, share_allocations
from ptekit.backends.vulkan.target import Target

# The first and the last call that touch a tensor. Both count, so a call's input and output never share.
Lifetime = tuple[int, int]


def plan_memory(graph: Graph, _: Target) -> None:
    spans, first_number = lifetimes(graph), 0
    # A device may keep buffers and images in different kinds of memory.
    for is_buffer in (False, True):
        tensors = [tensor for tensor in spans if (tensor.layout is Layout.BUFFER) == is_buffer]
        numbers = share_allocations([Need(*spans[tensor], footprint(tensor)) for tensor in tensors])
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.memory = first_number + number
        first_number += max(numbers, default=-1) + 1
    # Nothing touches these, yet the runtime would allocate each.
    for call in (call for call in graph.calls if call.name == UPDATE_AND_READ_CACHE):
        for state in call.written_state():
            state.memory = first_number


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """Inputs are uploaded before the first call, and outputs read after the last.

    Weights and state outlive every run, and are left out.
    """
    spans = {value: (-1, -1) for value in graph.inputs if isinstance(value, Tensor)}

    def touch(value: object, time: int) -> None:
        if isinstance(value, Tensor) and value in spans:
            spans[value] = (spans[value][0], time)

    for time, call in enumerate(graph.calls):
        # Measuring a tensor does not read its memory.
        for operand in call.reads() if call.name != MEASURE else ():
            touch(operand, time)
        if call.name != PREPACK:
            spans |= {result: (time, time) for result in call.tensor_results if not isinstance(result, State)}
    for value in graph.outputs:
        touch(value, len(graph.calls))
    return spans


def live_bytes(graph: Graph) -> list[int]:
    """During each call, and after the last."""
    changes = [0] * (len(graph.calls) + 2)
    for tensor, (first, last) in lifetimes(graph).items():
        changes[max(first, 0)] += footprint(tensor)
        changes[last + 1] -= footprint(tensor)
    return list(accumulate(changes))[:-1]


def activation_bytes(graph: Graph) -> int:
    """What the runtime allocates for tensors and attention's scores, but not for convolutions' scratch."""
    sizes: dict[object, int] = defaultdict(int)
    for tensor in lifetimes(graph):
        place = tensor if tensor.memory is None else tensor.memory
        sizes[place] = max(sizes[place], footprint(tensor))
    kernels = ((KERNELS.get(call.name), call.args) for call in graph.calls)
    scratch = (kernel.scratch(**args) for kernel, args in kernels if kernel and kernel.admits(args))
    return sum(sizes.values()) + max(scratch, default=0)
