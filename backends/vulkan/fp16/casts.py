"""Finds the calls that save less in fp16 than the casts around them would cost."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, State, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.exir_ext.minimum_cut import Conversion, calls_to_narrow

# A cast reads and writes each element, once in each dtype. Its float32 side is always a buffer, so a call
# that needs a float32 texture costs a copy as well.
_BYTES_TO_CAST = 2 + 4
_BYTES_TO_COPY = 4 + 4
# The user asked for fp16, so a call keeps it unless float32 saves more than this many bytes.
_PREFERENCE_FOR_FP16 = 2**12
# A call on a KV cache must have the cache's dtype, so no casts may outweigh its saving.
_OVERRIDING_SAVING = 2**60


def cheaper_in_float32(graph: Graph, float32_calls: Collection[Call], target: Target) -> list[Call]:
    """Returns the calls that should join `float32_calls`, for the fewest bytes moved with the casts."""
    neighbours: dict[Tensor, list[Call]] = defaultdict(list)
    for call in graph.calls:
        for value in (*call.reads(), *call.results):
            if isinstance(value, Tensor) and value.dtype == torch.float32:
                neighbours[value].append(call)
    conversions = [_cast_of(tensor, calls, float32_calls, target) for tensor, calls in neighbours.items()]
    if not any(conversion.calls and conversion.is_needed_wide for conversion in conversions):
        return []
    savings = {call: _saving(call) for call in graph.calls if call not in float32_calls}
    in_fp16 = set(calls_to_narrow(savings, conversions))
    return [call for call in savings if call not in in_fp16]


def _saving(call: Call) -> int:
    if any(isinstance(value, State) for value in call.reads()):
        return _OVERRIDING_SAVING
    float_weights = (x for x in KERNELS[call.name].data(call.args) if not isinstance(x, Tensor))
    activation_bytes, _ = bytes_moved(call)
    # Even a table, of which a call reads little, takes its bytes of the file and of memory.
    weight_bytes = sum(4 * math.prod(x.bounds) for x in float_weights)
    return (activation_bytes + weight_bytes) // 2 + _PREFERENCE_FOR_FP16


def _cast_of(
    tensor: Tensor, calls: Sequence[Call], float32_calls: Collection[Call], target: Target
) -> Conversion[Call]:
    bytes_per_element = _BYTES_TO_CAST
    if not all(_takes_buffers(call, target) for call in calls):
        bytes_per_element += _BYTES_TO_COPY
    return Conversion(
        cost=bytes_per_element * math.prod(tensor.bounds),
        calls=[call for call in calls if call not in float32_calls],
        is_needed_wide=any(call in float32_calls for call in calls),
    )


def _takes_buffers(call: Call, target: Target) -> bool:
    choices = KERNELS[call.name].supported_layouts(call.args, call.tensor_results, target)
    return any(choice.written is Layout.BUFFER for choice in choices)
