"""The bytes that a call moves, and what it costs a target in all."""

import math
from collections.abc import Container

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.sizes import MEASURE
from ptekit.backends.vulkan.target import Target

# A float32 element is read and written.
_BYTES_TO_COPY_ONE = 8


def bytes_moved(call: Call, uploaded: Container[Tensor] = ()) -> tuple[int, int]:
    """Of activations, read and written, and of weights. `uploaded` are the tensors that hold weights.

    Each operand counts once, as if the GPU's caches were perfect, and a kernel's own scratch not at all.
    """
    if call.name == MEASURE:
        return 0, 0
    kernel, written = KERNELS.get(call.name), sum(map(footprint, call.tensor_results))
    most = written if kernel and kernel.selects else math.inf
    sizes = {x: int(min(_size(x), most)) for x in call.reads() if isinstance(x, Operand)}
    weights = sum(size for x, size in sizes.items() if isinstance(x, Weight) or x in uploaded)
    return written + sum(sizes.values()) - weights, weights


def price(call: Call, target: Target) -> int:
    """The bytes that the target could move in the time that a call takes, before it has layouts.

    It is whole, or rounding could make two equal forms each look cheaper than the other, for ever.
    """
    kernel, (activations, weights) = KERNELS[call.name], bytes_moved(call)
    if kernel.rereads:
        activations = sum(map(footprint, call.tensor_results))
    tensors = (x for x in (*call.reads(), *call.results) if isinstance(x, Tensor))
    # Only a buffer has so many axes, which costs a copy into one and a copy back.
    detour = 2 if any(x.rank > target.texture_rank for x in tensors) else 1
    arithmetic = 0 if kernel.is_copy else kernel.operations(call.args, call.tensor_results)
    starts = kernel.dispatches(**call.args) * price_of_starting(target)
    return activations * detour + weights + arithmetic // target.operations_per_byte + starts


def price_of_starting(target: Target) -> int:
    """Of one shader."""
    return target.dispatch_cost * _BYTES_TO_COPY_ONE


def _size(x: Operand) -> int:
    return footprint(x) if isinstance(x, Tensor) else math.prod(x.shape) * x.dtype.itemsize
