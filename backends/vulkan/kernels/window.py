"""Kernels that slide a window over an image: convolutions and pools."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.kernel import Padding, Precision, kernel, require_no_fault, to_pack, words
from ptekit.backends.vulkan.kernels.parameter import (
    BOOL,
    INT,
    INTS,
    NULL,
    NUMBER,
    TENSOR,
    WEIGHT_OR_HALF,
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

_ON_IMAGES = {"layouts": [Layout.CHANNELS], "faults_on_other_layouts": True}
# From this many outputs, the runtime turns a plain convolution into a matrix product.
LEAST_FOR_IM2COL = 128


def is_depthwise(weight: Weight, groups: int) -> bool:
    return weight.shape[:2] == (groups, 1)


def is_tiled(weight: Weight) -> bool:
    """Whether a depthwise kernel has shaders of its own. The general one has two faults; see below."""
    return weight.shape[2:] in ((3, 3), (5, 5))


def depthwise_can_stride(weight: Weight, stride: list[int], dilation: list[int]) -> bool:
    """The general shader has no variant for a stride that differs from the dilation."""
    return is_tiled(weight) or stride == dilation


def depthwise_can_pad(x: Operand, weight: Weight, stride: list[int], dilation: list[int]) -> bool:
    """The general shader loses its place in the kernel at the right edge.

    The strided tiled one takes whatever lies past an image's edge, which is zero only at the full size.
    """
    return is_tiled(weight) and (stride == dilation or x.is_static)


def can_group(weight: Weight, groups: int) -> bool:
    """Groups must fill whole texels, and the 1x1 shader ignores them."""
    outputs, inputs, *window = weight.bounds
    return groups == 1 or (window != [1, 1] and inputs % 4 == 0 and (outputs // groups) % 4 == 0)


@cache
def divides_exactly(stride: int) -> bool:
    """The transposed shader divides by its stride in floats, which a GPU may do by the reciprocal."""
    multiples = np.arange(1, 2**14, dtype=np.float32)
    return bool((multiples * stride * (np.float32(1) / np.float32(stride)) == multiples).all())


def is_plain(weight: Weight, dilation: list[int], transposed: bool, groups: int, **_: object) -> bool:
    """Whether the runtime may turn it into a matrix product, by im2col."""
    is_dense = groups == 1 and not transposed and not is_depthwise(weight, groups)
    return is_dense and weight.shape[2:] != (1, 1) and dilation == [1, 1]


def _convolution_needs(result: Tensor, target: Target, is_forced: bool = False, **args: Any) -> list[Needs]:
    """Of the 2D texture that the weight is rearranged into, and of the dispatch."""
    weight, pixels = args["weight"], math.prod(result.bounds[2:])
    outputs, inputs = (groups_for(size, 4) for size in weight.shape[:2][:: -1 if args["transposed"] else 1])
    height, width = weight.shape[2:]
    if not args["transposed"] and is_depthwise(weight, args["groups"]):
        threads = pixels if is_tiled(weight) else pixels * outputs
        return [Needs(weight_texture_extent=max(outputs, height * width), work_groups=groups_for(threads))]
    is_pointwise = not args["transposed"] and height == width == 1
    is_always = is_forced or (is_plain(**args) and weight.shape[0] >= LEAST_FOR_IM2COL)
    is_im2col = is_always or (is_plain(**args) and Quirk.ALWAYS_IM2COL in target.quirks)
    needs = []
    if is_pointwise or is_im2col:
        taps = height * width * inputs
        # At least one row of the result is gathered at a time, and otherwise up to 16 MiB.
        texel = 4 * result.dtype.itemsize
        gathered = min(pixels, max(result.bounds[3], 2**24 // (taps * texel))) if is_im2col else 0
        needs += [
            to_pack(weight),
            Needs(weight_texture_extent=4 * outputs, buffer_bytes=gathered * taps * texel),
            Needs(weight_texture_extent=taps, work_groups=groups_for(gathered or groups_for(pixels, 4), 8)),
        ]
    if not is_pointwise and not is_always:
        needs += [Needs(weight_texture_extent=extent) for extent in (4 * inputs * width, outputs * height)]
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
    """The runtime's own choice of shader. It uses no test from above, so that a fault in one shows."""
    outputs, inputs, *window = weight.shape
    common = words(of_a_batch=x.shape[0] != 1)
    if (outputs, inputs) == (groups, 1):
        size = f"{window[0]}x{window[1]}" if window in ([3, 3], [5, 5]) else "of any size"
        return [f"depthwise {size}", *common, *words(strided=stride != dilation, padded=any(padding))]
    splits_texels = groups > 1 and (inputs % 4 or outputs // groups % 4)
    common += words(grouped=groups > 1, splitting_texels=splits_texels)
    if transposed:
        return ["transposed", *common, *words(dilated=dilation != [1, 1])]
    if window == [1, 1]:
        return ["pointwise", *common, *words(strided_or_padded=stride != [1, 1] or any(padding))]
    is_im2col = groups == 1 and dilation == [1, 1] and outputs >= LEAST_FOR_IM2COL
    return ["im2col" if is_im2col else "sliding", *common]


def _convolve_and_clamp(low: float, high: float, **args: Any) -> torch.Tensor:
    return aten.convolution(*args.values()).clamp(low, high)


_FILTER = {
    "x": TENSOR,
    "weight": WEIGHT_OR_HALF,
    "bias": optional(WEIGHT_OR_HALF),
    "stride": INTS,
    "padding": INTS,
    "dilation": INTS,
    "transposed": BOOL,
    "output_padding": INTS,
    "groups": INT,
}
_CONVOLVING = _ON_IMAGES | {
    "padding": Padding.FINITE,
    "reads_padding_of": "x",
    "rereads": True,
    "precision": Precision.RESCALES,
    "needs": _convolution_needs,
    "work": lambda weight, transposed, **_: math.prod(weight.shape) // weight.shape[transposed],
    "variant": _convolution_variant,
}


@kernel(aten.convolution.default, _FILTER, **_CONVOLVING)
@kernel(
    CLAMPED_CONVOLUTION,
    {**_FILTER, "low": NUMBER, "high": NUMBER},
    reference=_convolve_and_clamp,
    **_CONVOLVING,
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
    return (
        1,
        outputs,
        *((size - 1) * step - 2 * pad + window + extra for size, window, step, pad, extra in axes),
    )


@kernel(
    IM2COL_CONVOLUTION,
    _FILTER,
    reference=lambda **args: aten.convolution(*args.values()),
    **_CONVOLVING | {"needs": partial(_convolution_needs, is_forced=True)},
)
def convolution_by_im2col(**args: Any) -> Shape:
    """Whatever its size. It has no clamp."""
    is_dense = args["groups"] == 1 and not args["transposed"] and args["dilation"] == [1, 1]
    require(is_dense, "im2col takes neither groups nor dilation")
    return convolution(**args)


_POOL = {"x": TENSOR, "window": INTS, "stride": INTS, "padding": INTS}
_RESAMPLING = _ON_IMAGES | {"padding": Padding.AS_FINITE_AS_INPUTS}
_POOLING = _RESAMPLING | {
    "work": lambda window, **_: math.prod(window),
    "variant": lambda ceil_mode, **_: words(ceil_mode=ceil_mode),
}


@kernel(aten.max_pool2d.default, {**_POOL, "dilation": INTS, "ceil_mode": BOOL}, **_POOLING)
def max_pool(
    x: Operand, window: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> Shape:
    require(x.rank in (3, 4), "a pool takes an image, or a batch of them")
    _require_pairs(window, stride, padding, dilation)
    return (*x.shape[:-2], *window_counts(x, window, stride, padding, dilation, ceil_mode))


@kernel(
    aten.max_pool2d_with_indices.default,
    {**_POOL, "dilation": INTS, "ceil_mode": BOOL},
    also_gives=[torch.int32],
    **_POOLING,
)
def max_pool_and_indices(**args: Any) -> list[Shape]:
    """The form without them binds a float image where the shader declares one of integers."""
    return [max_pool(**args)] * 2


@kernel(
    aten.avg_pool2d.default,
    {**_POOL, "ceil_mode": BOOL, "counts_padding": BOOL, "divisor": optional(INT)},
    **_POOLING,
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
    **_RESAMPLING,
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
    """How many places a window takes along the height and the width."""
    counts = []
    for size, length, step, pad, gap in zip(x.shape[-2:], window, stride, padding, dilation, strict=True):
        count = (size + 2 * pad - gap * (length - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        starts_in_padding = ceil_mode and bound((count - 1) * step) >= bound(size) + pad
        counts.append(count - 1 if starts_in_padding else count)
    return counts
