"""Orders calls to keep little alive, and lets tensors that are never alive together share an allocation."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from ptekit.backends.vulkan.allocation import Need, share_allocations
from ptekit.backends.vulkan.graph import Call, Graph, Layout, Tensor, stored_elements
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, attention_scratch
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.sizes import MEASURE

# The first and the last call that touch a tensor. Both count, so a call's input and output never share.
Lifetime = tuple[int, int]


def lifetimes(graph: Graph) -> dict[Tensor, Lifetime]:
    """Inputs are uploaded before the first call, and outputs read after the last. Weights are left out."""
    spans = {value: (-1, -1) for value in graph.inputs if isinstance(value, Tensor)}

    def touch(value: object, time: int) -> None:
        if isinstance(value, Tensor) and value in spans:
            spans[value] = (spans[value][0], time)

    for time, call in enumerate(graph.calls):
        # Measuring a tensor does not read its memory.
        for operand in call.reads() if call.name != MEASURE else ():
            touch(operand, time)
        if call.name != PREPACK:
            spans |= {result: (time, time) for result in call.results if isinstance(result, Tensor)}
    for value in graph.outputs:
        touch(value, len(graph.calls))
    return spans


def plan_memory(graph: Graph) -> None:
    graph.calls = min(
        graph.calls, _on_demand(graph), key=lambda calls: max(live_bytes(replace(graph, calls=calls)))
    )
    spans, first_number = lifetimes(graph), 0
    # A device may keep buffers and images in different kinds of memory.
    for is_buffer in (False, True):
        tensors = [tensor for tensor in spans if (tensor.layout is Layout.BUFFER) == is_buffer]
        numbers = share_allocations([Need(*spans[tensor], footprint(tensor)) for tensor in tensors])
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.memory = first_number + number
        first_number += max(numbers, default=-1) + 1


def live_bytes(graph: Graph) -> list[int]:
    """During each call, and after the last."""
    changes = [0] * (len(graph.calls) + 2)
    for tensor, (first, last) in lifetimes(graph).items():
        changes[max(first, 0)] += footprint(tensor)
        changes[last + 1] -= footprint(tensor)
    return list(accumulate(changes))[:-1]


def _on_demand(graph: Graph) -> list[Call]:
    """The calls in another order: each as late as it can be, just before what first needs it."""
    makers = {result: call for call in graph.calls for result in call.results}
    position = {call: index for index, call in enumerate(graph.calls)}
    ordered: dict[Call, None] = {}
    pending = [makers[value] for value in reversed(graph.outputs) if value in makers]
    while pending:
        needed = (makers[read] for read in pending[-1].reads() if read in makers)
        if waiting := [call for call in needed if call not in ordered]:
            # The latest goes first: it tends to end the longest chain, during which the others need not wait.
            pending += sorted(waiting, key=position.__getitem__)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def footprint(tensor: Tensor) -> int:
    """In bytes."""
    return stored_elements(tensor, tensor.layout or Layout.BUFFER) * tensor.dtype.itemsize


def activation_bytes(graph: Graph) -> int:
    """What the runtime allocates for tensors and attention's scores, but not for convolutions' scratch."""
    sizes: dict[object, int] = defaultdict(int)
    for tensor in lifetimes(graph):
        place = tensor if tensor.memory is None else tensor.memory
        sizes[place] = max(sizes[place], footprint(tensor))
    attention = (call.args[:2] for call in graph.calls if call.name == ATTENTION)
    scratch = [
        attention_scratch(*pair) for pair in attention if [type(each) for each in pair] == [Tensor] * 2
    ]
    return sum(sizes.values()) + max(scratch, default=0)
