"""Lets tensors that are never alive at the same time share an allocation."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ptekit.backends.vulkan.ir import Call, Graph, Layout, State, Tensor, Value
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_AND_READ_CACHE
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.sizes import SYM_SIZE
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext import memory


@dataclass(frozen=True)
class _Accesses:
    """A call's accesses to planned memory. Weights and state have none, since they outlive every run."""

    call: Call

    def reads(self) -> Iterable[Value]:
        # Measuring a tensor does not read its memory.
        return () if self.call.name == SYM_SIZE else self.call.reads()

    def writes(self) -> Iterable[Tensor]:
        results = () if self.call.name == PREPACK else self.call.tensor_results
        return (result for result in results if not isinstance(result, State))


def plan_memory(graph: Graph, _: Target) -> None:
    spans = lifetimes(graph)
    next_number = 0
    # A device may keep buffers and images in different kinds of memory.
    textures = [tensor for tensor in spans if tensor.layout is not Layout.BUFFER]
    buffers = [tensor for tensor in spans if tensor.layout is Layout.BUFFER]
    for tensors in (textures, buffers):
        numbers = memory.share_allocations([spans[tensor] for tensor in tensors])
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.memory = next_number + number
        next_number += max(numbers, default=-1) + 1
    # The fused attention kernel never accesses the caches that it is given, so they can share one allocation.
    for call in graph.calls:
        if call.name == UPDATE_AND_READ_CACHE:
            for cache in call.written_state():
                cache.memory = next_number


def lifetimes(graph: Graph) -> dict[Tensor, memory.Lifetime]:
    """Returns the lifetime of each tensor apart from weights and state."""
    inputs = [value for value in graph.inputs if isinstance(value, Tensor)]
    outputs = [value for value in graph.outputs if isinstance(value, Tensor)]
    return memory.lifetimes([_Accesses(call) for call in graph.calls], footprint, inputs, outputs)


def live_bytes(graph: Graph) -> list[int]:
    """Returns the bytes that are alive during each call, and then after the last call."""
    return memory.live_bytes(lifetimes(graph).values(), len(graph.calls))


def activation_bytes(graph: Graph) -> int:
    """Returns the bytes of the runtime's tensors and attention scores, without convolutions' scratch."""
    sizes: dict[Tensor | int, int] = defaultdict(int)
    for tensor, lifetime in lifetimes(graph).items():
        allocation = tensor if tensor.memory is None else tensor.memory
        sizes[allocation] = max(sizes[allocation], lifetime.size)
    scratch = 0
    for call in graph.calls:
        # A file from another exporter may call unknown kernels, or pass other arguments.
        kernel = KERNELS.get(call.name)
        if kernel and kernel.admits(call.args):
            scratch = max(scratch, kernel.scratch(**call.args))
    return sum(sizes.values()) + scratch


def state_bytes(graph: Graph) -> int:
    """Returns the bytes of the tensors that last from one run to the next."""
    state = {x for call in graph.calls for x in (*call.reads(), *call.writes()) if isinstance(x, State)}
    # The fused attention kernel makes caches of its own. Those that it is given share one further allocation.
    unused = [footprint(cache) for cache in state if cache.memory is not None]
    return sum(map(footprint, state)) + max(unused, default=0)
