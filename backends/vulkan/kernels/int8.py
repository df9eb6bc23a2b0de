"""Kernels that read and write int8 tensors, and the conversions between those and floats.

Every int8 tensor is a buffer, packed as `storage.int8_packing` says. Its scale and zero point are arguments
of each call that touches it. Every shader saturates at -128 and 127, and a tie is rounded as the GPU likes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import Int8Packing, ceil_div, int8_packing
from ptekit.backends.vulkan.kernels.kernel import (
    LayoutChoice,
    Padding,
    require_no_fault,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.kernel import kernel as any_kernel
from ptekit.backends.vulkan.kernels.parameter import INT, INTS, NULL, NUMBER, TENSOR, TEXT, WEIGHT
from ptekit.backends.vulkan.kernels.window import window_counts
from ptekit.backends.vulkan.target import Needs, Quirk, Target, groups_for
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import require

QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
ADD = "et_vk.q8ta_add.default"
RELU = "et_vk.q8ta_relu.default"
LINEAR = "et_vk.q8ta_linear.default"
LINEAR_OF_ONE_ROW = "et_vk.q8ta_linear_gemv.default"
# The runtime computes this one by im2col or directly, whichever is faster on the device.
CONVOLUTION = "et_vk.q8ta_conv2d.default"
DIRECT_CONVOLUTION = "et_vk.q8ta_conv2d_general.default"
POINTWISE_CONVOLUTION = "et_vk.q8ta_conv2d_pw.default"
DEPTHWISE_CONVOLUTION = "et_vk.q8ta_conv2d_dw.default"
TRANSPOSED_CONVOLUTION = "et_vk.q8ta_conv2d_transposed.default"
LAYERS = (
    *(LINEAR, LINEAR_OF_ONE_ROW, CONVOLUTION, DIRECT_CONVOLUTION),
    *(POINTWISE_CONVOLUTION, DEPTHWISE_CONVOLUTION, TRANSPOSED_CONVOLUTION),
)

# The arguments after the scale and the zero point, which the runtime ignores.
QUANTIZE_SETTINGS = {"low": -128, "high": 127, "dtype": None}
DEQUANTIZE_SETTINGS = {**QUANTIZE_SETTINGS, "result_dtype": None}

# Off a Mali, im2col is used from this many input channels, and up to this many pixels of the result.
_IM2COL_LEAST_INPUTS = 32
_IM2COL_MOST_PIXELS = 4096

kernel = partial(any_kernel, dtypes=[torch.int8], layouts=[Layout.BUFFER])
_FLOAT_WEIGHT = replace(WEIGHT, dtype=torch.float32)
_INPUT = {"x": TENSOR, "x_scale": NUMBER, "x_zero": INT}
_RESULT = {"scale": NUMBER, "zero": INT}
_CONVERSION = {"x": TENSOR, **_RESULT, "low": INT, "high": INT, "dtype": NULL}
# The sums, the scales and the bias have an element for each output, and are padded to a multiple of 4.
_LAYER = {
    **_INPUT,
    "weight": replace(WEIGHT, dtype=torch.int8),
    "sums": replace(WEIGHT, dtype=torch.int32),
    "scales": _FLOAT_WEIGHT,
    **_RESULT,
    "bias": _FLOAT_WEIGHT,
}
_WINDOW = {"window": INTS, "stride": INTS, "padding": INTS}
_GROUPING = {"dilation": INTS, "groups": INT, "activation": TEXT}


def _quantized(x: torch.Tensor, scale: float, zero: int, **_: object) -> torch.Tensor:
    return ((x * (1 / scale)).round() + zero).clamp(-128, 127)


def _dequantized(x: torch.Tensor, scale: float, zero: int, **_: object) -> torch.Tensor:
    return (x.view(torch.int8).float() - zero) * scale


def _packing_variant(x: Operand, **_: object) -> list[str]:
    return [int8_packing(x).value] if x.dtype != torch.uint8 else []


def _dequantize_layouts(x: Operand, **_: object) -> Sequence[LayoutChoice]:
    written = [Layout.BUFFER] if x.dtype == torch.uint8 else Layout
    return [LayoutChoice(Layout.BUFFER, layout) for layout in written]


@kernel(
    QUANTIZE,
    _CONVERSION,
    reference=_quantized,
    dtypes=[torch.float32],
    first_result_dtypes=[torch.int8],
    layouts=[LayoutChoice(layout, Layout.BUFFER) for layout in Layout],
    variant=_packing_variant,
)
# It also reads a uint8 input, as signed bytes. Those are uploaded four to a word, since a texture would get
# the ones above 127 wrong without 8-bit storage.
@kernel(
    DEQUANTIZE,
    {**_CONVERSION, "result_dtype": NULL},
    reference=_dequantized,
    dtypes=[torch.int8, torch.uint8],
    first_result_dtypes=[torch.float32],
    layouts=_dequantize_layouts,
    padding=Padding.FINITE,
    variant=_packing_variant,
)
@kernel(
    RELU,
    {**_INPUT, **_RESULT},
    reference=lambda x, x_scale, x_zero, **grid: _quantized(_dequantized(x, x_scale, x_zero).relu(), **grid),
    variant=_packing_variant,
)
def elementwise(x: Operand, **_: object) -> Shape:
    require(0 < x.rank <= 4, "a tensor of bytes must have one to four axes")
    return x.shape


def _add(left: torch.Tensor, right: torch.Tensor, **args: Any) -> torch.Tensor:
    total = _dequantized(left, args["left_scale"], args["left_zero"])
    total += _dequantized(right, args["right_scale"], args["right_zero"])
    return _quantized(total, **args)


@kernel(
    ADD,
    {
        "left": TENSOR,
        "right": TENSOR,
        "left_scale": NUMBER,
        "left_zero": INT,
        "right_scale": NUMBER,
        "right_zero": INT,
        **_RESULT,
        "alpha": NUMBER,
    },
    reference=_add,
    variant=lambda left, **_: _packing_variant(left),
)
def add(left: Operand, right: Operand, alpha: float, **_: object) -> Shape:
    require_no_fault(left.bounds == right.bounds, "its shader does not broadcast")
    require_no_fault(alpha == 1, "its shader ignores alpha")
    return elementwise(left)


def _finish_layer(products: torch.Tensor, channel_axis: int, **args: Any) -> torch.Tensor:
    """Turns a layer's sums of integer products into its int8 result."""
    by_channel = products.movedim(channel_axis, -1)
    outputs = by_channel.shape[-1]
    values = by_channel.float() * (args["scales"][:outputs] * args["x_scale"]) + args["bias"][:outputs]
    if args["activation"] == "relu":
        values = values.relu()
    return _quantized(values, args["scale"], args["zero"]).movedim(-1, channel_axis)


def _require_layer(
    outputs: int, sums: Weight, scales: Weight, bias: Weight, activation: str, **_: object
) -> None:
    padded = (outputs + -outputs % 4,)
    require(sums.shape == scales.shape == bias.shape == padded, "sums, scales or bias do not match")
    require_no_fault(activation in ("none", "relu"), "the runtime has no such activation")


def _weight_texture(width: int, height: int) -> Needs:
    """Returns the needs of a packed weight. Beyond them it becomes a buffer, which no shader can read."""
    return Needs(weight_texture_extent=max(width, height))


def _linear(x: torch.Tensor, weight: torch.Tensor, **args: Any) -> torch.Tensor:
    return _finish_layer(F.linear(x.float() - args["x_zero"], weight.float()), -1, **args)


def _linear_needs(x: Operand, weight: Weight, **_: object) -> list[Needs]:
    outputs, width = weight.shape
    # A work group may be only four tiles high.
    row_groups = groups_for(ceil_div(bound(x.size(-2)), 4), 4)
    return [_weight_texture(ceil_div(outputs, 4), width // 4), Needs(work_groups=row_groups)]


def linear(x: Operand, weight: Weight, packing: Int8Packing, **args: Any) -> Shape:
    outputs, width = weight.shape
    require_no_fault(int8_packing(x) is packing, "the input is packed for another kernel")
    require_no_fault(x.rank < 3 or x.shape[0] == 1, "it is wrong for a batch of matrices")
    require_no_fault(width % 4 == 0, "its rows must be whole words")
    require(x.shape[-1] == width, "the weight does not match the input")
    _require_layer(outputs, **args)
    return (*x.shape[:-1], outputs)


for _name, _packing in ((LINEAR, Int8Packing.MATRIX), (LINEAR_OF_ONE_ROW, Int8Packing.ROW)):
    kernel(
        _name,
        {**_LAYER, "activation": TEXT},
        reference=_linear,
        is_compute_bound=True,
        needs=_linear_needs,
        work=lambda weight, **_: weight.shape[1],
    )(partial(linear, packing=_packing))


def _convolve(
    x: torch.Tensor, weight: torch.Tensor, window: list[int], groups: int, **args: Any
) -> torch.Tensor:
    centred = x.float() - args["x_zero"]
    if weight.dim() == 3:
        filters = weight[:, :, :groups].movedim(2, 0).unsqueeze(1).float()
    else:
        taps = weight[:, : math.prod(window) * x.shape[1] // groups]
        filters = taps.unflatten(1, (*window, -1)).movedim(3, 1).float()
    settings = {name: args[name] for name in ("stride", "padding", "dilation")}
    if "output_padding" in args:
        products = F.conv_transpose2d(
            centred, filters.transpose(0, 1), output_padding=args["output_padding"], **settings
        )
    else:
        products = F.conv2d(centred, filters, groups=groups, **settings)
    return _finish_layer(products, 1, **args)


def _image_shape(x: Operand, outputs: int, window: list[int], **args: Any) -> Shape:
    require_no_fault(x.rank == 4 and x.shape[0] == 1, "it is wrong for a batch of images")
    _require_layer(outputs, **args)
    if "output_padding" not in args:
        counts = window_counts(x, window, args["stride"], args["padding"], args["dilation"], ceil_mode=False)
        return (1, outputs, *counts)
    axes = zip(x.shape[2:], window, args["stride"], args["padding"], args["output_padding"], strict=True)
    return (
        1,
        outputs,
        *((size - 1) * step - 2 * pad + taps + extra for size, taps, step, pad, extra in axes),
    )


def _im2col_bytes(x: Operand, weight: Weight, groups: int, is_mali: bool = False, **args: Any) -> int:
    """Returns the size of the buffer in which `CONVOLUTION` gives every window a row, or 0 if it has none."""
    inputs = x.bounds[1] // groups
    height, width = map(bound, _image_shape(x, weight.shape[0], **args)[2:])
    is_faster = groups == 1 and (inputs >= _IM2COL_LEAST_INPUTS or height * width <= _IM2COL_MOST_PIXELS)
    if inputs % 4 or not (is_mali or is_faster):
        return 0
    return weight.shape[1] * groups * height * 4 * ceil_div(width, 4)


def _direct_needs(x: Operand, weight: Weight, window: list[int], groups: int, **args: Any) -> list[Needs]:
    height, width = window
    texture = _weight_texture(
        width * ceil_div(weight.shape[0], 4), height * ceil_div(x.bounds[1] // groups, 4)
    )
    return [texture, Needs(work_groups=args["result"].bounds[2])]


def _convolution_needs(target: Target, **args: Any) -> list[Needs]:
    """Returns the needs of both ways in which the runtime may compute `CONVOLUTION`."""
    gathered = _im2col_bytes(is_mali=Quirk.ALWAYS_IM2COL in target.quirks, **args)
    needs = _direct_needs(**args)
    if gathered:
        # A thread gathers a block of 16 bytes.
        needs.append(Needs(buffer_bytes=gathered, work_groups=groups_for(gathered // 16)))
        needs.append(_weight_texture(1, args["weight"].shape[1] // 4))
    return needs


def _convolution_variant(x: Operand, groups: int, **_: object) -> list[str]:
    return variant_labels(grouped=groups > 1, splitting_words=x.bounds[1] // groups % 4)


convolution_kernel = partial(
    kernel,
    reference=_convolve,
    is_compute_bound=True,
    needs=_direct_needs,
    work=lambda weight, **_: weight.shape[1],
    variant=_convolution_variant,
)


@convolution_kernel(
    CONVOLUTION,
    _LAYER | _WINDOW | _GROUPING,
    needs=_convolution_needs,
    scratch=_im2col_bytes,
    dispatches=lambda **args: 2 if _im2col_bytes(**args) else 1,
)
@convolution_kernel(DIRECT_CONVOLUTION, _LAYER | _WINDOW | _GROUPING)
def convolution(x: Operand, weight: Weight, groups: int, **args: Any) -> Shape:
    """Describes a convolution. A weight's row goes by height, width and channel, padded to whole words."""
    outputs, width = weight.shape
    shape = _image_shape(x, outputs, **args)
    inputs = x.bounds[1] // groups
    taps = math.prod(args["window"]) * inputs
    require(width == taps + -taps % 4, "the weight does not match the input")
    has_whole_words = inputs % 4 == outputs // groups % 4 == 0
    require_no_fault(groups == 1 or has_whole_words, "a group's inputs and outputs must be whole words")
    return shape


@convolution_kernel(POINTWISE_CONVOLUTION, _LAYER | _WINDOW | _GROUPING)
def pointwise_convolution(**args: Any) -> Shape:
    is_plain = args["window"] == args["stride"] == [1, 1] and not any(args["padding"]) and args["groups"] == 1
    require_no_fault(is_plain, "it ignores its window, stride, padding and groups")
    return convolution(**args)


@convolution_kernel(TRANSPOSED_CONVOLUTION, _LAYER | _WINDOW | {"output_padding": INTS} | _GROUPING)
def transposed_convolution(**args: Any) -> Shape:
    require_no_fault(args["dilation"] == [1, 1], "a transposed convolution has no dilation")
    require(args["groups"] == 1, "a transposed convolution has no groups")
    return convolution(**args)


def _depthwise_needs(weight: Weight, result: Tensor, **_: object) -> list[Needs]:
    height, width, channels = weight.shape
    return [_weight_texture(channels // 4, height * ceil_div(width, 4)), Needs(work_groups=result.bounds[2])]


@convolution_kernel(
    DEPTHWISE_CONVOLUTION,
    _LAYER | _WINDOW | _GROUPING,
    is_compute_bound=False,
    needs=_depthwise_needs,
    work=lambda window, **_: math.prod(window),
    variant=lambda groups, **_: variant_labels(splitting_words=groups % 4),
)
def depthwise_convolution(x: Operand, weight: Weight, groups: int, **args: Any) -> Shape:
    """Describes a depthwise convolution. Its weight has the channels last, padded to whole words."""
    shape = _image_shape(x, groups, **args)
    require_no_fault(x.shape[1] == groups, "each channel must be a group")
    require(weight.shape == (*args["window"], groups + -groups % 4), "the weight does not match the input")
    return shape
