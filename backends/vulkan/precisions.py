"""What `quantize="auto"` may choose on a target, and what each choice costs there."""

from dataclasses import replace
from functools import partial

import torch
from torch.fx import Node

from ptekit.backends.vulkan.fp16_rounding import Fp16Rounding
from ptekit.backends.vulkan.int8_costs import clamp_cost, int8_costs_for
from ptekit.backends.vulkan.ops.lowering import reason_for_float32
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Feature
from ptekit.exir_ext.encodings.int8_costs import element_count
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.precisions import Precisions

# With the first, only what could overflow stays in float32.
_FP16_ERROR_BUDGETS = (1.0, 5e-2, 5e-3)
# A cast moves 6 bytes an element. It needs buffers, and the copies to and from those move up to 12 more.
_CAST_BYTES = 14


def precisions_for(options: VulkanOptions) -> Precisions:
    fp16_options = []
    if Feature.FLOAT16 in options.target.features and not options.force_fp16:
        fp16_options = [
            replace(options, force_fp16=True, fp16_error_budget=budget) for budget in _FP16_ERROR_BUDGETS
        ]

    def is_in_fp16(node: Node) -> bool:
        return options.force_fp16 and not reason_for_float32(node, options)

    return Precisions(
        overhead=partial(_overhead, options),
        int8_costs=int8_costs_for(options),
        is_in_fp16=is_in_fp16,
        rounding=partial(Fp16Rounding, is_in_fp16),
        cast_cost=_cast_cost,
        fp16_options=fp16_options,
    )


def _overhead(options: VulkanOptions, layer: Layer, encoding: str) -> int:
    if encoding == "fp16" and Feature.FLOAT16 not in options.target.features:
        # It is stored in float32 after all.
        return 0 if layer.kind is LayerKind.EMBEDDING else 2 * element_count(layer.weight)
    if encoding != "int8" or layer.kind is not LayerKind.CONVOLUTION:
        return 0
    # This kernel has no fp16 shader.
    casts = _CAST_BYTES * element_count(layer.input) + _cast_cost(layer.call) if options.force_fp16 else 0
    return casts + clamp_cost(layer)


def _cast_cost(start: Node) -> int:
    """Counts every tensor up to the next layers, since the calls that read float32 stay in float32 too."""
    reached = {start}
    pending = [start]
    while pending:
        users = [user for user in pending.pop().users if user not in reached and not layer_of(user)]
        pending += [user for user in users if torch.is_tensor(user.meta.get("val"))]
        reached.update(pending)
    return _CAST_BYTES * sum(map(element_count, reached))
