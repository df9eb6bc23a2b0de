"""The memory traffic of a call, and the cost model that guides rewrites and the choice of layouts."""

import math
from collections.abc import Container

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kv_cache import UPDATE_CACHE
from ptekit.backends.vulkan.kernels.sizes import SYM_SIZE
from ptekit.backends.vulkan.target import Target

# Copying a float32 element reads four bytes and writes four.
_BYTES_PER_COPIED_ELEMENT = 8


def bytes_moved(call: Call, uploaded: Container[Tensor] = ()) -> tuple[int, int]:
    """Returns the bytes of activations that a call reads and writes, and the bytes of weights that it reads.

    `uploaded` are the tensors that hold weights. Each operand counts once, as if the GPU's caches were
    perfect, and a kernel's own scratch memory does not count.
    """
    if call.name == SYM_SIZE:
        return 0, 0
    kernel = KERNELS.get(call.name)
    written = sum(map(footprint, call.tensor_results))
    read = {x: _size_in_bytes(x) for x in call.reads() if isinstance(x, Operand)}
    if call.name == UPDATE_CACHE and read:
        # It reads the new rows and writes them. The rest of the cache is not touched.
        return 2 * min(read.values()), 0
    if kernel and kernel.selects:
        read = {x: min(size, written) for x, size in read.items()}
    weights = sum(size for x, size in read.items() if isinstance(x, Weight) or x in uploaded)
    return written + sum(read.values()) - weights, weights


def call_cost(call: Call, target: Target) -> int:
    """Returns the bytes that the target could move in the time that a call takes, before layouts are chosen.

    The cost is an integer. With floats, two equal graphs could each look cheaper than the other, for ever.
    """
    kernel = KERNELS[call.name]
    activations, weights = bytes_moved(call)
    if kernel.is_compute_bound:
        activations = sum(map(footprint, call.tensor_results))
    tensors = (x for x in (*call.reads(), *call.results) if isinstance(x, Tensor))
    if any(x.rank > target.texture_rank for x in tensors):
        # Only a buffer has so many axes, which costs a copy into a buffer and a copy back.
        activations *= 2
    operations = 0 if kernel.is_copy else kernel.operations(call.args, call.tensor_results)
    dispatches = kernel.dispatches(**call.args) * dispatch_cost_in_bytes(target)
    return activations + weights + operations // target.operations_per_byte + dispatches


def dispatch_cost_in_bytes(target: Target) -> int:
    """Returns the cost of starting one shader."""
    return target.dispatch_cost * _BYTES_PER_COPIED_ELEMENT


def _size_in_bytes(x: Operand) -> int:
    return footprint(x) if isinstance(x, Tensor) else math.prod(x.shape) * x.dtype.itemsize
