"""Kernels whose weights are integers. The runtime checks few of their rules, and is wrong without them."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.kernel import (
    Padding,
    Precision,
    buffer_for_sums,
    kernel,
    require_no_fault,
    words,
)
from ptekit.backends.vulkan.kernels.parameter import INT, INTS, NUMBER, TENSOR, WEIGHT, optional
from ptekit.backends.vulkan.kernels.window import window_counts
from ptekit.backends.vulkan.target import Needs, groups_for, to_store
from ptekit.exir_ext.encodings.packed import decode
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

LINEAR_INT4 = "et_vk.linear_q4gsw.default"
LINEAR_INT8 = "et_vk.linear_q8csw.default"
CONVOLUTION_INT8 = "et_vk.conv2d_q8csw.default"
CONVOLUTION_OF_INT8 = "et_vk.conv2d_q8ta_q8csw.default"

_NIBBLES, _BYTES, _SUMS = (replace(WEIGHT, dtype=dtype) for dtype in (torch.uint8, torch.int8, torch.int32))


def _require_per_output(outputs: int, bias: Weight | None, scale_count: int) -> None:
    require(
        scale_count == outputs and (bias is None or bias.shape == (outputs,)), "scales or bias do not match"
    )
    require(outputs % 4 == 0, "the outputs must fill whole texels")


def _rows_times(x: Operand, outputs: int, width: int) -> Shape:
    require_no_fault(x.rank == 2 or (x.rank == 3 and x.shape[0] == 1), "it is wrong for a batch of matrices")
    require(x.shape[-1] == width, "the weight does not match the input")
    return (*x.shape[:-1], outputs)


def _rows_in_fours(x: Operand) -> int:
    return 4 * groups_for(bound(x.size(-2)), 4) * bound(x.size(-1)) * x.dtype.itemsize


def _int4_needs(x: Operand, weight: Weight, scales: Weight, **_: object) -> list[Needs]:
    """The weight's rows are padded to eights. In float16, the input is transposed into a buffer."""
    return [
        Needs(buffer_bytes=8 * groups_for(weight.shape[0], 8) * weight.shape[1]),
        Needs(buffer_bytes=_rows_in_fours(x) * (x.dtype == torch.float16)),
        to_store(scales, Layout.BUFFER, is_written=True),
    ]


def decoded_int4(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return decode(weight, scales.T, None, (len(weight), 2 * weight.shape[1]), False, scales.dtype)


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: Any, **_: object) -> torch.Tensor:
    return F.linear(x, weight, bias)


@kernel(
    LINEAR_INT4,
    {"x": TENSOR, "weight": _NIBBLES, "scales": WEIGHT, "group": INT, "bias": optional(WEIGHT)},
    reference=_multiply,
    decoded=lambda weight, scales, **_: {"weight": decoded_int4(weight, scales)},
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.FINITE,
    precision=Precision.RESCALES,
    needs=_int4_needs,
    scratch=lambda x, **_: _rows_in_fours(x) * (x.dtype == torch.float16),
    work=lambda x, **_: x.bounds[-1],
    variant=lambda x, **_: words(one_row=x.bounds[-2] == 1),
)
def linear_int4(x: Operand, weight: Weight, scales: Weight, group: int, bias: Weight | None) -> Shape:
    """The scales have a row for each group."""
    outputs, width = weight.shape[0], 2 * weight.shape[1]
    require_no_fault(width % 8 == group % 4 == 0, "its rows must be whole words, and its groups whole texels")
    require(scales.shape[0] * group == width, "the groups do not cover a row")
    _require_per_output(outputs, bias, scales.shape[1])
    return _rows_times(x, outputs, width)


@kernel(
    LINEAR_INT8,
    {"x": TENSOR, "weight": _BYTES, "scales": WEIGHT, "bias": optional(WEIGHT)},
    reference=_multiply,
    decoded=lambda weight, scales, **_: {"weight": weight * scales[:, None]},
    layouts=lambda x, **_: (Layout.WIDTH, *buffer_for_sums(x)),
    padding=Padding.FINITE,
    precision=Precision.RESCALES,
    work=lambda x, **_: x.bounds[-1],
)
def linear_int8(x: Operand, weight: Weight, scales: Weight, bias: Weight | None) -> Shape:
    outputs, width = weight.shape
    require_no_fault(width % 4 == 0, "its rows must be whole texels")
    _require_per_output(outputs, bias, scales.shape[0])
    return _rows_times(x, outputs, width)


def _result_sizes(x: Operand, **args: Any) -> list[Size]:
    return window_counts(
        x, args["window"], args["stride"], args["padding"], args["dilation"], ceil_mode=False
    )


def _gathered_bytes(x: Operand, weight: Weight, groups: int, **args: Any) -> int:
    """Every window is first copied into a row of one buffer."""
    counts = _result_sizes(x, **args)
    return 16 * groups_for(math.prod(map(bound, counts)), 4) * weight.shape[1] * groups


def _convolution_needs(result: Tensor, **args: Any) -> list[Needs]:
    tiles = groups_for(math.prod(result.bounds[2:]), 4)
    # A work group may be only four tiles high.
    return [Needs(buffer_bytes=_gathered_bytes(**args), work_groups=groups_for(tiles, 4))]


def _convolve(
    x: Any, weight: Any, scales: Any, bias: Any, window: list[int], groups: int, **args: Any
) -> Any:
    if "x_scale" in args:
        step, zero = args["x_scale"], args["x_zero"]
        x = (x / step).round().clamp(-128 - zero, 127 - zero) * step
    taps = weight[:, : math.prod(window) * x.shape[1] // groups] * scales[:, None]
    filters = taps.unflatten(1, (*window, -1)).movedim(3, 1)
    return F.conv2d(x, filters, bias, args["stride"], args["padding"], args["dilation"], groups)


_SETTINGS = {
    "scales": WEIGHT,
    "bias": optional(WEIGHT),
    **dict.fromkeys(("window", "stride", "padding", "dilation"), INTS),
    "groups": INT,
}
_CONVOLVING = {
    "reference": _convolve,
    "dtypes": [torch.float32],
    "layouts": [Layout.CHANNELS],
    "padding": Padding.FINITE,
    "needs": _convolution_needs,
    "scratch": _gathered_bytes,
    "work": lambda weight, **_: weight.shape[1],
    "variant": lambda x, groups, **_: words(grouped=groups > 1, splitting_texels=x.bounds[1] // groups % 4),
}


@kernel(CONVOLUTION_INT8, {"x": TENSOR, "weight": _BYTES, **_SETTINGS}, **_CONVOLVING)
# With integer dot products, it rounds x to int8 and multiplies integers. Without, it is the other.
@kernel(
    CONVOLUTION_OF_INT8,
    {"x": TENSOR, "x_scale": NUMBER, "x_zero": INT, "weight": _BYTES, "sums": _SUMS, **_SETTINGS},
    **_CONVOLVING,
)
def convolution_int8(
    x: Operand, weight: Weight, scales: Weight, bias: Weight | None, groups: int, **args: Any
) -> Shape:
    """A row of the weight goes by height, width and then channel, and is padded to whole texels."""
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
