"""Kernels that slide a window over an image: convolutions and pools."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import ceil_div
from ptekit.backends.vulkan.kernels.kernel import (
    Padding,
    Precision,
    kernel,
    needs_to_pack,
    require_no_fault,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.parameter import (
    BOOL,
    INT,
    INTS,
    NULL,
    NUMBER,
    TENSOR,
    WEIGHT_OR_FP16,
    optional,
)
from ptekit.backends.vulkan.target import Needs, Quirk, Target, groups_for
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

CONVOLUTION = "aten.convolution.default"
CLAMPED_CONVOLUTION = "et_vk.conv_with_clamp.default"
IM2COL_CONVOLUTION = "et_vk.conv2d_gemm.default"
MAX_POOL = "aten.max_pool2d_with_indices.default"

_IMAGE_FIELDS = {"layouts": [Layout.CHANNELS], "faults_on_other_layouts": True}
# From this many output channels, the runtime computes a plain convolution as a matmul, by im2col.
IM2COL_MIN_OUTPUTS = 128
# The runtime gathers up to this much for im2col at a time, but at least one row of the result.
_IM2COL_BYTES = 2**24


def is_depthwise(weight: Weight, groups: int) -> bool:
    return weight.shape[:2] == (groups, 1)


def is_tiled(weight: Weight) -> bool:
    """Says whether a depthwise weight of this size has shaders of its own.

    The general shader has two faults: see `depthwise_can_stride` and `depthwise_can_pad`.
    """
    return weight.shape[2:] in ((3, 3), (5, 5))


def depthwise_can_stride(weight: Weight, stride: list[int], dilation: list[int]) -> bool:
    """Says whether a depthwise shader has this stride. The general one needs it to equal the dilation."""
    return is_tiled(weight) or stride == dilation


def depthwise_can_pad(x: Operand, weight: Weight, stride: list[int], dilation: list[int]) -> bool:
    """Says whether the depthwise shader handles padding correctly.

    The general shader loses its position in the window at the right edge. The strided, tiled shader reads
    whatever lies past the image's edge, which is zero only if the image is at its upper bound.
    """
    return is_tiled(weight) and (stride == dilation or x.is_static)


def can_group(weight: Weight, groups: int) -> bool:
    """Says whether the shaders support these groups. Each must fill whole texels, and 1x1 ignores them."""
    outputs, inputs, *window = weight.bounds
    return groups == 1 or (window != [1, 1] and inputs % 4 == 0 and (outputs // groups) % 4 == 0)


@cache
def divides_exactly(stride: int) -> bool:
    """Says whether the transposed shader's division by this stride is exact.

    The shader divides in floats, which a GPU may do by multiplying with the reciprocal.
    """
    multiples = np.arange(1, 2**14, dtype=np.float32)
    return bool((multiples * stride * (np.float32(1) / np.float32(stride)) == multiples).all())


def is_plain(weight: Weight, dilation: list[int], transposed: bool, groups: int, **_: object) -> bool:
    """Says whether the runtime may compute a convolution as a matmul, by im2col."""
    is_dense = groups == 1 and not transposed and not is_depthwise(weight, groups)
    return is_dense and weight.shape[2:] != (1, 1) and dilation == [1, 1]


def _convolution_needs(result: Tensor, target: Target, is_forced: bool = False, **args: Any) -> list[Needs]:
    """Returns what a convolution's dispatch needs, and the 2D texture into which its weight is packed.

    `is_forced` says that the call uses im2col whatever its size.
    """
    weight = args["weight"]
    outputs, inputs, height, width = weight.shape
    if args["transposed"]:
        outputs, inputs = inputs, outputs
    output_texels = ceil_div(outputs, 4)
    input_texels = ceil_div(inputs, 4)
    pixels = math.prod(result.bounds[2:])
    if not args["transposed"] and is_depthwise(weight, args["groups"]):
        threads = pixels if is_tiled(weight) else pixels * output_texels
        extent = max(output_texels, height * width)
        return [Needs(weight_texture_extent=extent, work_groups=groups_for(threads))]

    is_pointwise = not args["transposed"] and height == width == 1
    is_im2col_everywhere = is_forced or (is_plain(**args) and weight.shape[0] >= IM2COL_MIN_OUTPUTS)
    may_be_im2col = is_im2col_everywhere or (is_plain(**args) and Quirk.ALWAYS_IM2COL in target.quirks)
    needs = []
    if is_pointwise or may_be_im2col:
        taps = height * width * input_texels
        window_bytes = taps * 4 * result.dtype.itemsize
        gathered = 0
        if may_be_im2col:
            gathered = min(pixels, max(result.bounds[3], _IM2COL_BYTES // window_bytes))
        threads = gathered or ceil_div(pixels, 4)
        needs += [
            needs_to_pack(weight),
            Needs(weight_texture_extent=4 * output_texels, buffer_bytes=gathered * window_bytes),
            Needs(weight_texture_extent=taps, work_groups=groups_for(threads, 8)),
        ]
    if not is_pointwise and not is_im2col_everywhere:
        needs += [
            Needs(weight_texture_extent=4 * input_texels * width),
            Needs(weight_texture_extent=output_texels * height),
        ]
    return needs


def _convolution_variant(
    x: Operand,
    weight: Weight,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    **_: object,
) -> list[str]:
    """Returns labels for the shader that the runtime picks.

    It deliberately uses none of the predicates above, so that the ledger exposes a mistake in one of them.
    """
    outputs, inputs, *window = weight.shape
    common = variant_labels(of_a_batch=x.shape[0] != 1)
    if (outputs, inputs) == (groups, 1):
        size = f"{window[0]}x{window[1]}" if window in ([3, 3], [5, 5]) else "of any size"
        return [
            f"depthwise {size}",
            *common,
            *variant_labels(strided=stride != dilation, padded=any(padding)),
        ]
    splits_texels = groups > 1 and (inputs % 4 or outputs // groups % 4)
    common += variant_labels(grouped=groups > 1, splitting_texels=splits_texels)
    if transposed:
        return ["transposed", *common, *variant_labels(dilated=dilation != [1, 1])]
    if window == [1, 1]:
        return ["pointwise", *common, *variant_labels(strided_or_padded=stride != [1, 1] or any(padding))]
    is_im2col = groups == 1 and dilation == [1, 1] and outputs >= IM2COL_MIN_OUTPUTS
    return ["im2col" if is_im2col else "sliding", *common]


def _convolve_and_clamp(low: float, high: float, **args: Any) -> torch.Tensor:
    return aten.convolution(*args.values()).clamp(low, high)


_CONVOLUTION_PARAMETERS = {
    "x": TENSOR,
    "weight": WEIGHT_OR_FP16,
    "bias": optional(WEIGHT_OR_FP16),
    "stride": INTS,
    "padding": INTS,
    "dilation": INTS,
    "transposed": BOOL,
    "output_padding": INTS,
    "groups": INT,
}
_CONVOLUTION_FIELDS = _IMAGE_FIELDS | {
    "padding": Padding.FINITE,
    "reads_padding_of": "x",
    "is_compute_bound": True,
    "precision": Precision.RESCALES,
    "needs": _convolution_needs,
    "work": lambda weight, transposed, **_: math.prod(weight.shape) // weight.shape[1 if transposed else 0],
    "variant": _convolution_variant,
}


@kernel(aten.convolution.default, _CONVOLUTION_PARAMETERS, **_CONVOLUTION_FIELDS)
@kernel(
    CLAMPED_CONVOLUTION,
    {**_CONVOLUTION_PARAMETERS, "low": NUMBER, "high": NUMBER},
    reference=_convolve_and_clamp,
    **_CONVOLUTION_FIELDS,
)
def convolution(
    x: Operand,
    weight: Weight,
    bias: Weight | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    **_: float,
) -> Shape:
    require(x.rank == weight.rank == 4 and x.shape[0] == 1, "a convolution takes one image")
    _require_pairs(stride, padding, dilation, output_padding)
    outputs, inputs, height, width = weight.bounds
    if transposed:
        outputs, inputs = inputs, outputs
        require(
            groups == 1 and dilation == [1, 1], "a transposed convolution has neither groups nor dilation"
        )
    elif is_depthwise(weight, groups):
        require_no_fault(
            depthwise_can_stride(weight, stride, dilation), "no depthwise shader has this kernel and stride"
        )
        require_no_fault(
            not any(padding) or depthwise_can_pad(x, weight, stride, dilation),
            "this depthwise convolution is wrong at its padded edges",
        )
    else:
        require_no_fault(can_group(weight, groups), "this grouped convolution gives wrong numbers")
    require(x.shape[1] == inputs * groups, "the weight does not match the input")
    require(bias is None or bias.shape == (outputs,), "the bias does not match the weight")
    require_no_fault(bias is None or bias.dtype == weight.dtype, "the bias is uploaded in its weight's dtype")

    if not transposed:
        return (1, outputs, *window_counts(x, [height, width], stride, padding, dilation, ceil_mode=False))
    axes = zip(x.shape[2:], (height, width), stride, padding, output_padding, strict=True)
    sizes = [(size - 1) * step - 2 * pad + window + extra for size, window, step, pad, extra in axes]
    return (1, outputs, *sizes)


@kernel(
    IM2COL_CONVOLUTION,
    _CONVOLUTION_PARAMETERS,
    reference=lambda **args: aten.convolution(*args.values()),
    **_CONVOLUTION_FIELDS | {"needs": partial(_convolution_needs, is_forced=True)},
)
def convolution_by_im2col(**args: Any) -> Shape:
    """Describes a convolution that uses im2col at any size. It has no fused clamp."""
    is_dense = args["groups"] == 1 and not args["transposed"] and args["dilation"] == [1, 1]
    require(is_dense, "im2col takes neither groups nor dilation")
    return convolution(**args)


_POOL_PARAMETERS = {"x": TENSOR, "window": INTS, "stride": INTS, "padding": INTS}
_RESAMPLE_FIELDS = _IMAGE_FIELDS | {"padding": Padding.AS_FINITE_AS_INPUTS}
_POOL_FIELDS = _RESAMPLE_FIELDS | {
    "work": lambda window, **_: math.prod(window),
    "variant": lambda ceil_mode, **_: variant_labels(ceil_mode=ceil_mode),
}


@kernel(aten.max_pool2d.default, {**_POOL_PARAMETERS, "dilation": INTS, "ceil_mode": BOOL}, **_POOL_FIELDS)
def max_pool(
    x: Operand, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> Shape:
    require(x.rank in (3, 4), "a pool takes an image, or a batch of them")
    _require_pairs(window, stride, padding, dilation)
    return (*x.shape[:-2], *window_counts(x, window, stride, padding, dilation, ceil_mode))


@kernel(
    aten.max_pool2d_with_indices.default,
    {**_POOL_PARAMETERS, "dilation": INTS, "ceil_mode": BOOL},
    other_result_dtypes=[torch.int32],
    **_POOL_FIELDS,
)
def max_pool_and_indices(**args: Any) -> list[Shape]:
    """Describes the max pool that rules use, even where the indices are not read.

    The kernel without indices binds a float image where its shader declares an integer one.
    """
    return [max_pool(**args)] * 2


@kernel(
    aten.avg_pool2d.default,
    {**_POOL_PARAMETERS, "ceil_mode": BOOL, "counts_padding": BOOL, "divisor": optional(INT)},
    **_POOL_FIELDS,
)
def average_pool(
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    divisor: int | None,
    **_: bool,
) -> Shape:
    require(divisor is None or divisor > 0, "the shader ignores a negative divisor")
    return max_pool(x, window, stride, padding, [1, 1], ceil_mode)


@kernel(
    aten.upsample_bilinear2d.vec,
    {"x": TENSOR, "sizes": INTS, "align_corners": BOOL, "scales": NULL},
    **_RESAMPLE_FIELDS,
)
def upsample(x: Operand, sizes: list[int], align_corners: bool, **_: None) -> Shape:
    _require_pairs(sizes)
    require(
        x.rank == 4 and all(isinstance(size, int) for size in x.shape[2:]),
        "its scale is fixed when the graph loads",
    )
    require(not align_corners or 1 not in sizes, "aligning the corners of one pixel divides by zero")
    return (*x.shape[:2], *sizes)


def _require_pairs(*lists: Sequence[int]) -> None:
    require(all(len(values) == 2 for values in lists), "a window's settings take one number per image axis")


def window_counts(
    x: Operand, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> list[Size]:
    """Returns how many positions a window takes along the height and along the width."""
    counts = []
    for size, length, step, pad, gap in zip(x.shape[-2:], window, stride, padding, dilation, strict=True):
        rounding = step - 1 if ceil_mode else 0
        count = (size + 2 * pad - gap * (length - 1) - 1 + rounding) // step + 1
        starts_in_padding = ceil_mode and bound((count - 1) * step) >= bound(size) + pad
        counts.append(count - 1 if starts_in_padding else count)
    return counts
