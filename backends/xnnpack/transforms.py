"""The rewrites that prepare a program for XNNPACK.

A quantized program is given its kernels in the ATen dialect, before any call is decomposed. Every program is
rewritten once more in the edge dialect.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ptekit.backends.xnnpack.kernels import (
    Assignment,
    Kernel,
    channel_scales,
    linear_kernel,
    may_be_slow,
    needs_int8_weight,
)
from ptekit.exir_ext import transforms
from ptekit.exir_ext.encodings.grid import Grid, grid_of
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.on_cpu import claim, mark_reencoded
from ptekit.exir_ext.encodings.operators import add_quantized_weight, packed_in, round_to_grid
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, set_arguments, used_results
from ptekit.exir_ext.graph.programs import is_static, tensors_of
from ptekit.exir_ext.graph.provenance import add_note, approximate, approximations_of, mark, marked
from ptekit.exir_ext.quantization.rounding import quantize
from ptekit.exir_ext.safeguards.cpu_calls import reason_kept_on_cpu
from ptekit.exir_ext.transforms import Transform
from ptekit.exir_ext.transforms.batch_norm import BATCH_NORMS

# It is `aten.linear` under a name that nothing decomposes. Its weight is a `dequantize`.
_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define("quantized_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("quantized_linear", F.linear, "CompositeExplicitAutograd")
quantized_linear = torch.ops.ptekit.quantized_linear.default

# The key of the mark on a max pool that XNNPACK is to take.
_POOL = "ptekit_xnnpack_pool"
_MAX_RANK = 6
# An int8 add takes inputs whose scales, relative to the result's, are in this range.
_LEAST_SCALE_RATIO = 2**-10
# This limit also holds for a layer's input scale times its weight's, relative to the result's.
_LARGEST_SCALE_RATIO = 2**8 - 1
_DYNAMIC_DEQUANTIZES = (
    "torchao.dequantize_affine.default",
    "quantized_decomposed.dequantize_per_tensor.tensor",
)
_DYNAMIC_QUANTIZES = ("torchao.quantize_affine.default", "quantized_decomposed.quantize_per_tensor.tensor")
_SLOW_GROUPS = "on many rows at once, int4 in groups can be slower than float32, and int8 is faster"
_APPROXIMATIONS = {
    Kernel.DYNAMIC_INT8: "its input is rounded to int8 on each call, and any scales of groups to bfloat16",
    Kernel.STATIC_INT8: "it computes in integers, so a result may be one step from the float computation's",
}


@Transform
def fold_weight_permutes(editor: Editor) -> None:
    """Replaces each permute of a constant by the permuted constant, in an edge program.

    By that stage a linear layer is a matmul with a transposed weight, which XNNPACK needs as a constant.
    """
    if editor.program.dialect != "EDGE":
        return
    for node in editor.calls(aten.permute.default):
        weight = editor.viewed_constant(node)
        if weight is not None and all(user.op != "output" for user in node.users):
            editor.replace(node, editor.add_constant(weight.contiguous(), node.name))


@Transform
def assign_quantized_kernels(editor: Editor) -> None:
    """Claims an ATen program's roundings, and gives each quantized layer and add a kernel if one fits."""
    if editor.program.dialect == "EDGE":
        return
    # XNNPACK would fold batch norms by itself, but only into weights that it then stores in float32.
    transforms.fold_batch_norm.rewrite(editor)
    transforms.adopt_quantized_weights.rewrite(editor)
    for layer, weight in _quantized_layers(editor):
        _assign_dynamic_kernel(editor, layer, weight)
    transforms.adopt_quantized_activations.rewrite(editor)
    # torchao's integer matmuls have now become float ones, whose weights are cast from bytes.
    transforms.adopt_quantized_weights.rewrite(editor)
    transforms.fold_clamps_into_grids.rewrite(editor)

    for rounding in editor.calls(round_to_grid):
        if _fits(rounding, first_input(rounding)) and grid_of(rounding):
            claim(rounding)
    for pool in editor.calls(aten.max_pool2d.default):
        x = first_input(pool)
        if _fits(pool, x) and x not in editor.constants and _has_pooling_kernel(pool):
            mark(pool, _POOL, "yes")
    for add in editor.calls(aten.add.Tensor):
        _assign_int8_add(add)
    for layer, weight in _quantized_layers(editor):
        if layer.kind is LayerKind.LINEAR and needs_int8_weight(layer, weight):
            _widen_to_int8(editor, layer, weight)
            _assign(editor, layer, Assignment(Kernel.DYNAMIC_INT8))
        elif assignment := _static_kernel(editor, layer, weight) or _kernel_on_floats(layer, weight):
            _assign(editor, layer, assignment)


@Transform
def restore_max_pools(editor: Editor) -> None:
    """Undoes the decomposition of a quantized program's max pools, since XNNPACK computes no indices."""
    for pool in editor.calls(aten.max_pool2d_with_indices.default):
        if marked(pool, _POOL) and used_results(pool) == {0}:
            restored = editor.call(pool, aten.max_pool2d.default, *pool.args)
            claim(restored)
            for result in list(pool.users):
                editor.replace(result, restored)


def _fits(node: Node, operand: Node) -> bool:
    """Says whether XNNPACK takes a call's operand and its result, and may take the call."""
    return not reason_kept_on_cpu(node) and all(
        x.dtype == torch.float32
        and x.dim() <= _MAX_RANK
        and not has_free_unbacked_symbols(x)
        and x.numel() != 0
        for x in (*tensors_of(operand), *tensors_of(node))
    )


def _has_pooling_kernel(pool: Node) -> bool:
    x, window, stride, _, dilation, ceil_mode = arguments(pool).values()
    # A single number stands for both axes.
    window = (window[0], window[-1])
    stride = (stride[0], stride[-1]) if stride else window
    leaves_no_gaps = stride[0] <= window[0] and stride[1] <= window[1] and max(dilation) == 1
    return (
        x.meta["val"].dim() == 4 and max(window) > 1 and leaves_no_gaps and (not ceil_mode or is_static(pool))
    )


def _quantized_layers(editor: Editor) -> list[tuple[Layer, Packed]]:
    """Lists the unassigned linear layers and convolutions whose quantized weight has a row per output."""
    found = []
    for layer in filter(None, map(layer_of, editor.graph.nodes)):
        weight = packed_in(layer.weight, editor.constants)
        if layer.kind in (LayerKind.EMBEDDING, LayerKind.EXPERTS):
            continue
        if weight is None or weight.is_transposed != layer.is_transposed:
            continue
        # ExecuTorch would fold the norm into the decoded weight, which could then not be encoded again.
        if layer.is_convolution and any(aten_op(user) in BATCH_NORMS for user in layer.call.users):
            continue
        args = arguments(layer.call)
        is_scaled = args.get("alpha", 1) != 1 or args.get("beta", 1) != 1
        is_free = editor.is_call(layer.call, aten_op(layer.call)) and not Assignment.of(layer.call)
        if is_free and not is_scaled and len(weight.shape) <= 4 and _fits(layer.call, layer.input):
            found.append((layer, weight))
    return found


def _assign_dynamic_kernel(editor: Editor, layer: Layer, weight: Packed) -> None:
    """Hands XNNPACK the rounding of a layer's input, if torchao or PT2E does that on each call."""
    rounded = layer.input
    if str(aten_op(rounded)) not in _DYNAMIC_DEQUANTIZES or weight.scales is None:
        return
    integers = first_input(rounded)
    if str(aten_op(integers)) not in _DYNAMIC_QUANTIZES or integers.meta["val"].dtype != torch.int8:
        return
    if any(operand in editor.constants for operand in integers.all_input_nodes):
        return
    if layer.kind is LayerKind.LINEAR:
        assignment = linear_kernel(layer, weight) and Assignment(Kernel.DYNAMIC_INT8)
    else:
        scales = _convolution_scales(layer, weight)
        # XNNPACK takes any convolution with one input channel to a group for a depthwise one.
        is_plain = len(weight.shape) == 4 and weight.shape[1] > 1 and not layer.is_transposed
        assignment = Assignment(Kernel.DYNAMIC_INT8, scales=scales) if scales and is_plain else None
    if assignment:
        set_arguments(layer.call, **{layer.input_name: first_input(integers)})
        if not rounded.users:
            editor.erase(rounded)
        _assign(editor, layer, assignment)


def _static_kernel(editor: Editor, layer: Layer, weight: Packed) -> Assignment | None:
    grids = _grids_around(layer.call, layer.input)
    scales = channel_scales(weight)
    if not grids or scales is None or (_bias(layer) and not _has_constant_bias(editor, layer)):
        return None
    if float(scales.max()) * grids[0].scale / grids[1].scale > _LARGEST_SCALE_RATIO:
        return None
    if layer.kind is LayerKind.LINEAR:
        return Assignment(Kernel.STATIC_INT8, grids)
    per_channel = _convolution_scales(layer, weight)
    return Assignment(Kernel.STATIC_INT8, grids, per_channel) if per_channel else None


def _convolution_scales(layer: Layer, weight: Packed) -> tuple[float, ...]:
    """Returns the scale of each output channel, or none if no integer kernel takes the weight."""
    scales = channel_scales(weight)
    if scales is None or (layer.is_transposed and layer.groups > 1):
        return ()
    return tuple(scales.tolist())


def _kernel_on_floats(layer: Layer, weight: Packed) -> Assignment | None:
    if layer.kind is LayerKind.LINEAR:
        kernel = linear_kernel(layer, weight)
    else:
        kernel = Kernel.FP16_WEIGHT if weight.bits == 16 else None
    return Assignment(kernel) if kernel else None


def _widen_to_int8(editor: Editor, layer: Layer, weight: Packed) -> None:
    """Quantizes a grouped weight again, to int8 with one scale for each row."""
    in_int8 = quantize(replace(weight, is_transposed=False).decode(), bits=8, group=None).packed
    widened = replace(in_int8, is_transposed=weight.is_transposed)
    old = layer.weight
    set_arguments(
        layer.call, **{layer.weight_name: add_quantized_weight(editor, layer.call, widened, torch.float32)}
    )
    if not old.users:
        editor.erase(old)
    approximate(
        layer.call, f"no fast kernel takes its weight in {weight.encoding}, so that is rounded to int8"
    )


def _assign_int8_add(add: Node) -> None:
    left, right, alpha = arguments(add).values()
    grids = _grids_around(add, left, right)
    if not grids or alpha != 1:
        return
    *inputs, result = grids
    if all(_LEAST_SCALE_RATIO < grid.scale / result.scale < _LARGEST_SCALE_RATIO for grid in inputs):
        Assignment(Kernel.STATIC_INT8, grids).attach_to(add)
        approximate(add, _APPROXIMATIONS[Kernel.STATIC_INT8])


def _grids_around(call: Node, *inputs: Any) -> tuple[Grid, ...]:
    """Returns the grids of a call's inputs and of its only user, or none unless all of them are roundings."""
    grids = [grid_of(node) for node in (*inputs, *call.users)]
    return tuple(filter(None, grids)) if len(call.users) == 1 and all(grids) else ()


def _bias(layer: Layer) -> Node | None:
    return arguments(layer.call).get("self" if layer.input_name == "mat1" else "bias")


def _has_constant_bias(editor: Editor, layer: Layer) -> bool:
    """Says whether a layer's bias is a constant with one element for each output channel."""
    bias = _bias(layer)
    if bias is None or bias not in editor.constants:
        return False
    return layer.is_convolution or editor.constants[bias].shape == layer.call.meta["val"].shape[-1:]


def _assign(editor: Editor, layer: Layer, assignment: Assignment) -> None:
    if layer.is_convolution:
        call = layer.call
        mark_reencoded(call)
    else:
        weight = packed_in(layer.weight, editor.constants)
        is_slow = weight and may_be_slow(layer, weight)
        call = _as_quantized_linear(editor, layer)
        if is_slow:
            add_note(call, _SLOW_GROUPS)
    assignment.attach_to(call)
    if approximation := _APPROXIMATIONS.get(assignment.kernel):
        approximate(call, "; ".join([*approximations_of(call), approximation]))


def _as_quantized_linear(editor: Editor, layer: Layer) -> Node:
    """Replaces a linear layer of any form by a `quantized_linear`, and returns that."""
    untransposed = arguments(layer.weight) | {"is_transposed": False}
    weight = editor.call(layer.call, aten_op(layer.weight), *untransposed.values())
    bias = _bias(layer)
    is_bias_inside = _has_constant_bias(editor, layer)
    linear = editor.call(layer.call, quantized_linear, layer.input, weight, bias if is_bias_inside else None)
    if bias and not is_bias_inside:
        editor.replace(layer.call, editor.call(layer.call, aten.add.Tensor, linear, bias))
    else:
        editor.replace(layer.call, linear)
    claim(weight)
    claim(linear)
    return linear


TRANSFORMS = (assign_quantized_kernels, restore_max_pools, fold_weight_permutes, transforms.drop_dead_code)
