"""Tells which calls have to be split."""

from ptekit.backends.vulkan.ir import Call
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.target import Target


def fits(call: Call, target: Target) -> bool:
    """Says whether the call is within the target's limits in at least one layout."""
    return not call.tensor_results or KERNELS[call.name].fits(call.args, call.tensor_results, target)
