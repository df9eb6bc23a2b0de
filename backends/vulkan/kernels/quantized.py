"""Kernels with quantized weights.

The runtime checks few of their preconditions, and is wrong without them.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import ceil_div
from ptekit.backends.vulkan.kernels.kernel import (
    Padding,
    Precision,
    buffer_for_sums,
    kernel,
    require_no_fault,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.parameter import INT, INTS, NUMBER, TENSOR, WEIGHT, optional
from ptekit.backends.vulkan.kernels.window import window_counts
from ptekit.backends.vulkan.target import Needs, needs_to_store
from ptekit.exir_ext.encodings.packed import decode
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

LINEAR_INT4 = "et_vk.linear_q4gsw.default"
LINEAR_INT8 = "et_vk.linear_q8csw.default"
CONVOLUTION_INT8 = "et_vk.conv2d_q8csw.default"
CONVOLUTION_OF_INT8 = "et_vk.conv2d_q8ta_q8csw.default"

# Two int4 values are packed into each byte.
_INT4_WEIGHT = replace(WEIGHT, dtype=torch.uint8)
_INT8_WEIGHT = replace(WEIGHT, dtype=torch.int8)
_ROW_SUMS = replace(WEIGHT, dtype=torch.int32)


def _require_per_output(outputs: int, bias: Weight | None, scale_count: int) -> None:
    require(
        scale_count == outputs and (bias is None or bias.shape == (outputs,)), "scales or bias do not match"
    )
    require(outputs % 4 == 0, "the outputs must fill whole texels")


def _linear_shape(x: Operand, outputs: int, width: int) -> Shape:
    require_no_fault(x.rank == 2 or (x.rank == 3 and x.shape[0] == 1), "it is wrong for a batch of matrices")
    require(x.shape[-1] == width, "the weight does not match the input")
    return (*x.shape[:-1], outputs)


def _int4_scratch(x: Operand, **_: object) -> int:
    """Returns the bytes of the buffer into which an fp16 input is transposed, four rows at a time."""
    if x.dtype != torch.float16:
        return 0
    return 4 * ceil_div(bound(x.size(-2)), 4) * bound(x.size(-1)) * x.dtype.itemsize


def _int4_needs(x: Operand, weight: Weight, scales: Weight, **_: object) -> list[Needs]:
    """Returns what the weight, the scratch buffer and the scales need. The rows are padded to eights."""
    return [
        Needs(buffer_bytes=8 * ceil_div(weight.shape[0], 8) * weight.shape[1]),
        Needs(buffer_bytes=_int4_scratch(x)),
        needs_to_store(scales, Layout.BUFFER, is_written=True),
    ]


def dequantize_int4(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Dequantizes a weight and scales that are laid out for `LINEAR_INT4`."""
    shape = (len(weight), 2 * weight.shape[1])
    return decode(weight, scales.T, None, shape, False, scales.dtype)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **_: object) -> torch.Tensor:
    return F.linear(x, weight, bias)


@kernel(
    LINEAR_INT4,
    {"x": TENSOR, "weight": _INT4_WEIGHT, "scales": WEIGHT, "group": INT, "bias": optional(WEIGHT)},
    reference=_linear,
    decoded_weights=lambda weight, scales, **_: {"weight": dequantize_int4(weight, scales)},
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.FINITE,
    precision=Precision.RESCALES,
    needs=_int4_needs,
    scratch=_int4_scratch,
    work=lambda x, **_: x.bounds[-1],
    variant=lambda x, **_: variant_labels(one_row=x.bounds[-2] == 1),
)
def linear_int4(x: Operand, weight: Weight, scales: Weight, group: int, bias: Weight | None) -> Shape:
    """Describes a linear layer with an int4 weight. The scales have a row for each group."""
    outputs = weight.shape[0]
    width = 2 * weight.shape[1]
    require_no_fault(width % 8 == group % 4 == 0, "its rows must be whole words, and its groups whole texels")
    require(scales.shape[0] * group == width, "the groups do not cover a row")
    _require_per_output(outputs, bias, scales.shape[1])
    return _linear_shape(x, outputs, width)


@kernel(
    LINEAR_INT8,
    {"x": TENSOR, "weight": _INT8_WEIGHT, "scales": WEIGHT, "bias": optional(WEIGHT)},
    reference=_linear,
    decoded_weights=lambda weight, scales, **_: {"weight": weight * scales[:, None]},
    layouts=lambda x, **_: (Layout.WIDTH, *buffer_for_sums(x)),
    padding=Padding.FINITE,
    precision=Precision.RESCALES,
    work=lambda x, **_: x.bounds[-1],
)
def linear_int8(x: Operand, weight: Weight, scales: Weight, bias: Weight | None) -> Shape:
    outputs, width = weight.shape
    require_no_fault(width % 4 == 0, "its rows must be whole texels")
    _require_per_output(outputs, bias, scales.shape[0])
    return _linear_shape(x, outputs, width)


def _result_sizes(x: Operand, **args: Any) -> list[Size]:
    return window_counts(
        x, args["window"], args["stride"], args["padding"], args["dilation"], ceil_mode=False
    )


def _im2col_bytes(x: Operand, weight: Weight, groups: int, **args: Any) -> int:
    """Returns the size of the buffer in which the kernel first gives every window a row."""
    counts = _result_sizes(x, **args)
    return 16 * ceil_div(math.prod(map(bound, counts)), 4) * weight.shape[1] * groups


def _convolution_needs(result: Tensor, **args: Any) -> list[Needs]:
    tiles = ceil_div(math.prod(result.bounds[2:]), 4)
    # A work group may be only four tiles high.
    return [Needs(buffer_bytes=_im2col_bytes(**args), work_groups=ceil_div(tiles, 4))]


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    window: list[int],
    groups: int,
    **args: Any,
) -> torch.Tensor:
    if "x_scale" in args:
        scale = args["x_scale"]
        zero = args["x_zero"]
        x = (x / scale).round().clamp(-128 - zero, 127 - zero) * scale
    taps = weight[:, : math.prod(window) * x.shape[1] // groups] * scales[:, None]
    filters = taps.unflatten(1, (*window, -1)).movedim(3, 1)
    return F.conv2d(x, filters, bias, args["stride"], args["padding"], args["dilation"], groups)


_SETTINGS = {
    "scales": WEIGHT,
    "bias": optional(WEIGHT),
    **dict.fromkeys(("window", "stride", "padding", "dilation"), INTS),
    "groups": INT,
}
_CONVOLUTION_FIELDS = {
    "reference": _convolve,
    "dtypes": [torch.float32],
    "layouts": [Layout.CHANNELS],
    "padding": Padding.FINITE,
    "needs": _convolution_needs,
    "scratch": _im2col_bytes,
    "work": lambda weight, **_: weight.shape[1],
    "variant": lambda x, groups, **_: variant_labels(
        grouped=groups > 1, splitting_texels=x.bounds[1] // groups % 4
    ),
}


@kernel(CONVOLUTION_INT8, {"x": TENSOR, "weight": _INT8_WEIGHT, **_SETTINGS}, **_CONVOLUTION_FIELDS)
# On a GPU with integer dot products, this kernel quantizes x to int8 and multiplies integers. On any other,
# it does the same as `CONVOLUTION_INT8`.
@kernel(
    CONVOLUTION_OF_INT8,
    {"x": TENSOR, "x_scale": NUMBER, "x_zero": INT, "weight": _INT8_WEIGHT, "sums": _ROW_SUMS, **_SETTINGS},
    **_CONVOLUTION_FIELDS,
)
def convolution_int8(
    x: Operand, weight: Weight, scales: Weight, bias: Weight | None, groups: int, **args: Any
) -> Shape:
    """Describes a convolution with an int8 weight.

    A row of the weight is ordered by height, width and then channel, and is padded to whole texels.
    """
    require_no_fault(x.rank == 4 and x.shape[0] == 1, "it is wrong for a batch of images")
    require(x.is_static, "it never resizes its result")
    taps = math.prod(args["window"]) * x.bounds[1] // groups
    require(weight.shape[1] == taps + -taps % 4, "the weight does not match the input")
    require_no_fault(
        groups == 1 or weight.shape[0] // groups % 4 == 0, "a group's outputs must be whole texels"
    )
    _require_per_output(weight.shape[0], bias, scales.shape[0])
    counts = _result_sizes(x, **args)
    return (1, weight.shape[0], *counts)
