"""Lets tensors that are never alive together share an allocation."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from ptekit.backends.vulkan.graph import Graph, Layout, Tensor, stored_elements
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


@dataclass
class _Allocation:
    is_buffer: bool
    busy: list[Lifetime] = field(default_factory=list)

    def reserve(self, span: Lifetime) -> bool:
        at = bisect_left(self.busy, span)
        is_free = (at == 0 or self.busy[at - 1][1] < span[0]) and (
            at == len(self.busy) or span[1] < self.busy[at][0]
        )
        if is_free:
            self.busy.insert(at, span)
        return is_free


def plan_memory(graph: Graph) -> None:
    """An allocation is as large as its largest tensor, so the largest go first and the rest fill gaps."""
    spans = lifetimes(graph)
    allocations: list[_Allocation] = []
    for tensor in sorted(spans, key=footprint, reverse=True):
        # A device may keep buffers and images in different kinds of memory.
        is_buffer = tensor.layout is Layout.BUFFER
        for number, allocation in enumerate(allocations):
            if allocation.is_buffer == is_buffer and allocation.reserve(spans[tensor]):
                tensor.memory = number
                break
        else:
            tensor.memory = len(allocations)
            allocations.append(_Allocation(is_buffer, [spans[tensor]]))


def footprint(tensor: Tensor) -> int:
    """In bytes."""
    return stored_elements(tensor, tensor.layout or Layout.BUFFER) * tensor.dtype.itemsize


def activation_bytes(graph: Graph) -> int:
    """What the runtime allocates, apart from weights and its kernels' own scratch."""
    sizes: dict[object, int] = defaultdict(int)
    for tensor in lifetimes(graph):
        place = tensor if tensor.memory is None else tensor.memory
        sizes[place] = max(sizes[place], footprint(tensor))
    return sum(sizes.values())
