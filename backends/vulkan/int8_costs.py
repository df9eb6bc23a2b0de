"""What int8 activations save on a GPU, measured by a trial run of each call's int8 rule."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.backends.vulkan.ir import Call, Layout, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels import KERNELS, int8
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.int8.combining import PRODUCTS_PER_WORD
from ptekit.backends.vulkan.ops.int8.rules import lower_with_grids
from ptekit.backends.vulkan.ops.int8_batches import is_small_batch
from ptekit.backends.vulkan.ops.int8_tensors import Grid
from ptekit.backends.vulkan.ops.lowering import add_input
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs, element_count
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.packed import transposed_if
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.graph.sizes import size_of, upper_bound
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS
from ptekit.exir_ext.verdict import Refusal

_ANY_GRID = Grid(scale=1.0, lowest=-128, highest=127)


def _saving(options: VulkanOptions, call: Int8Call) -> int | None:
    if call.result.meta["val"].dim() > 4:
        # The layer could flatten such tensors, but they would be rounded in floats.
        return None
    try:
        kernel_calls = _int8_kernel_calls(call, options)
    except Refusal:
        return None
    in_int8 = sum(bytes_moved(each)[0] for each in kernel_calls)
    in_floats = sum(map(float_bytes, (*call.inputs, call.result)))
    layer = layer_of(call.node)
    if not layer:
        # A layer gains by integer arithmetic, but a pool or a concatenation would have needed none.
        operations = sum(
            KERNELS[each.name].operations(each.args, each.tensor_results) for each in kernel_calls
        )
        in_int8 += operations // (PRODUCTS_PER_WORD * options.target.operations_per_byte)
    if call.is_clamped and not (layer and layer.is_convolution):
        # In floats, only a convolution has its clamp fused.
        in_floats += 2 * float_bytes(call.result)
    if call.keeps_grid:
        # The max pool of floats writes indices too.
        in_floats += float_bytes(call.result)
    return in_floats - in_int8


def _int8_kernel_calls(call: Int8Call, options: VulkanOptions) -> list[Call]:
    """Lowers a call on shapes alone, and returns its calls without the conversions. May raise a Refusal."""
    builder = Builder(options)
    layer = layer_of(call.node)

    def operand(source: Node) -> Any:
        if layer and source is layer.weight:
            return _int8_weight(layer)
        value = source.meta["val"]
        is_bias = source not in call.inputs and source.op == "placeholder" and torch.is_tensor(value)
        return Weight(tuple(value.shape), value.dtype) if is_bias else add_input(builder, source)

    args = map_arg(tuple(arguments(call.node).values()), operand)
    shape = tuple(map(size_of, call.result.meta["val"].shape))
    lower_with_grids(builder, call.node, args, shape, [_ANY_GRID] * len(call.inputs), _ANY_GRID)
    return [each for each in builder.graph.calls if each.name in (*int8.LAYERS, int8.ADD)]


def _int8_weight(layer: Layer) -> QuantizedWeight:
    """Returns a layer's weight as it would be in int8, with shapes and no values."""
    shape = tuple(
        transposed_if(layer.is_transposed, torch.empty(layer.weight.meta["val"].shape, device="meta")).shape
    )
    return QuantizedWeight(
        values=Weight((shape[0], math.prod(shape[1:])), torch.int8),
        scales=Weight((shape[0], 1), torch.float32),
        zeros=None,
        shape=shape,
        is_transposed=layer.is_transposed,
        is_tied=False,
        largest_linear_result=0,
    )


def float_bytes(tensor: Node) -> int:
    bounds = _bounds(tensor)
    return footprint(Tensor(bounds, Layout.CHANNELS if len(bounds) == 4 else Layout.BUFFER))


def _conversion(tensor: Node) -> int:
    cut_or_join = 2 * float_bytes(tensor) if is_small_batch(_bounds(tensor)) else 0
    return float_bytes(tensor) + footprint(Tensor(_bounds(tensor), dtype=torch.int8)) + cut_or_join


def _bounds(tensor: Node) -> tuple[int, ...]:
    return tuple(upper_bound(size) or 1 for size in tensor.meta["val"].shape)


def clamp_cost(layer: Layer) -> int:
    """Returns the bytes that the clamp after a convolution moves if the weight is int8.

    The kernel for float inputs and an int8 weight has no fused clamp, and the one for an fp16 weight has.
    """
    is_clamped = [aten_op(user) in CLAMPS for user in layer.call.users] == [True]
    return 2 * float_bytes(layer.call) if layer.kind is LayerKind.CONVOLUTION and is_clamped else 0


def _prefers_fp16(layer: Layer) -> bool:
    return clamp_cost(layer) > element_count(layer.weight)


def int8_costs_for(options: VulkanOptions) -> Int8Costs:
    return Int8Costs(saving=partial(_saving, options), conversion=_conversion, prefers_fp16=_prefers_fp16)


# These are for the default target, so that `verify` can repeat a choice without knowing the options.
INT8_COSTS = int8_costs_for(VulkanOptions())
