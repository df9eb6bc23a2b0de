"""Convolutions. Each step turns one that the shaders get wrong into an equivalent that they get right."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ir.storage import ceil_div
from ptekit.backends.vulkan.kernels import window
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, unary
from ptekit.backends.vulkan.ops.builder import MISPLACES_NANS, Builder
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.int8_tensors import Grid, grid_of
from ptekit.backends.vulkan.ops.movement import pad, permute, take, view
from ptekit.backends.vulkan.ops.quantized import convolve_with_integers
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.packed import unpack_integers
from ptekit.exir_ext.graph.operators import arguments, first_input
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.transforms.conv_clamp import CONVOLUTIONS, conv_with_clamp, convolution_arguments
from ptekit.exir_ext.verdict import Condition, Refusal

_CONSTANT_WEIGHT = Condition("its weight is computed, and the runtime takes only a constant")
_FIXED_DEPTH = Condition("a 3D convolution needs a fixed depth")
_FIXED_SETTINGS = Condition("its strides, paddings and groups must be fixed numbers")
_FIXED_HEIGHT = Condition("a strided or transposed convolution of a batch needs a fixed height")
_FEW_GROUPS = Condition("its groups are too many to merge for the shader")

# Merging groups adds zeros to the weight, which may grow to this many elements.
_LARGEST_MERGED_WEIGHT = 2**24
# An Adreno 840's im2col has varied between runs with 168 to 192 output channels, and not with 160 or 200.
ADRENO_FAULTY_OUTPUTS = range(161, 200)
# Cutting the outputs here leaves both parts below that range.
_ADRENO_CUT = 100


@dataclass(frozen=True)
class Filter:
    """The arguments of `aten.convolution` after the input, and what is fused into the convolution."""

    weight: Weight
    bias: Weight | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    # The bounds of a fused clamp, if any.
    bounds: tuple[float, ...] = ()
    # The scale of each output channel, if the weight is int8.
    scales: Weight | None = None
    # The grid of the input, if that is int8 too.
    grid: Grid | None = None


@lowers(
    *CONVOLUTIONS,
    conv_with_clamp,
    given=[
        _CONSTANT_WEIGHT,
        _FIXED_DEPTH,
        _FIXED_SETTINGS,
        _FIXED_HEIGHT,
        _FEW_GROUPS,
        MISPLACES_NANS,
    ],
)
def convolution(
    builder: Builder,
    x: Operand,
    weight: Operand | QuantizedWeight,
    bias: Operand | None,
    *_: object,
    node: Node,
    shape: Shape,
) -> Operand:
    if not isinstance(weight, Weight | QuantizedWeight):
        raise Refusal(_CONSTANT_WEIGHT.reason)
    stride, padding, dilation, transposed, output_padding, groups = convolution_arguments(node)[3:]
    is_fixed = all(
        isinstance(number, int) for number in (*stride, *padding, *dilation, *output_padding, groups)
    )
    _FIXED_SETTINGS.require(is_fixed)
    args = arguments(node)
    bounds = (args["min"], args["max"]) if "min" in args else ()
    conv = Filter(
        weight=weight.unscaled() if isinstance(weight, QuantizedWeight) else weight,
        bias=None,
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
        output_padding=output_padding,
        groups=groups,
    )
    factors = None
    if isinstance(weight, QuantizedWeight):
        conv, factors = _with_quantized_weight(builder, x, conv, weight, grid_of(first_input(node)))

    if factors is None:
        # A fused bias must have the precision of the weight.
        is_fp16 = conv.weight.dtype == torch.float16
        if isinstance(bias, Weight) and is_fp16 and _is_exact_in_fp16(bias):
            bias = bias.to(torch.float16)
        if bias is None or (isinstance(bias, Weight) and (bias.dtype == torch.float16) == is_fp16):
            return view(builder, _convolve_any(builder, x, replace(conv, bias=bias, bounds=bounds)), shape)

    result = _convolve_any(builder, x, conv)
    spatial_ones = (1,) * (result.rank - 2)
    if factors is not None:
        result = multiply(builder, result, view(builder, factors, (factors.shape[0], *spatial_ones)))
    if bias is not None:
        result = add(builder, result, view(builder, bias, (bias.shape[0], *spatial_ones)))
    if bounds:
        result = unary(builder, "aten.clamp.default", result, *bounds)
    return view(builder, result, shape)


def _is_exact_in_fp16(bias: Weight) -> bool:
    if not bias.is_known:
        return True
    values = bias.read()
    return bool((values.half() == values).all())


def _with_quantized_weight(
    builder: Builder, x: Operand, conv: Filter, weight: QuantizedWeight, grid: Grid | None
) -> tuple[Filter, Weight | None]:
    """Returns the convolution to call, and the factors by which its outputs must then be scaled, if any."""
    if weight.scales is None:
        return conv, None
    if weight.groups > 1 or weight.is_transposed != conv.transposed:
        builder.notes.append("its scales are not one for each output, so its weight is stored in float32")
        return replace(conv, weight=weight.dequantized()), None
    is_static_2d = x.is_static and conv.weight.rank < 5
    is_depthwise = window.is_depthwise(conv.weight, conv.groups)
    if is_static_2d and not (weight.zeros or conv.transposed or is_depthwise):
        return replace(conv, scales=weight.scales.reshape((-1,)), grid=grid), None
    builder.notes.append(
        "no int8 kernel fits it, so its integers are stored in float16, and scaled afterwards"
    )

    def centred(values: torch.Tensor, zeros: torch.Tensor | int = 0) -> torch.Tensor:
        # The values are scaled below 1, so that their sums stay in fp16's range.
        return ((unpack_integers(values) - zeros) / 256).half()

    fp16_weight = weight.in_shape(centred, *filter(None, (weight.values, weight.zeros)))
    copies = conv.groups if conv.transposed else 1
    factors = Weight.derive(lambda scales: 256 * scales.flatten().repeat(copies), weight.scales)
    return replace(conv, weight=fp16_weight), factors


def _convolve_any(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a convolution of any rank. The result has a batch axis and at least two spatial axes."""
    if x.rank < conv.weight.rank:
        x = view(builder, x, (1, *x.shape))
    if x.rank == 5:
        return _convolve_volume(builder, x, conv)
    if x.rank == 3:
        x = view(builder, x, (*x.shape[:2], 1, x.shape[2]))
        conv = as_2d(conv)
    if x.shape[0] == 1:
        return _convolve(builder, x, conv)
    return (
        _convolve_transposed_batch(builder, x, conv) if conv.transposed else _convolve_batch(builder, x, conv)
    )


def _convolve_volume(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a 3D convolution to a 2D one.

    Each depth of the result is one image of a batch, whose channels are those of the slices under the kernel.
    """
    batch, channels, depth, height, width = x.shape
    _FIXED_DEPTH.require(isinstance(depth, int))
    sources = _slices_under(conv, bound(depth))
    count, taps = sources.shape
    planes = view(builder, x, (batch * channels, depth, height, width))
    if (sources == bound(depth)).any():
        planes = pad(builder, planes, [0, 0, 0, 0, 0, 1])
    slices = index_select(builder, planes, 1, Weight.of(sources))
    slices = view(builder, slices, (batch, channels, count, taps * height * width))
    slices = permute(builder, slices, [0, 2, 1, 3])
    images = view(builder, slices, (batch * count, channels * taps, height, width))
    flat = Weight.derive(
        lambda weight: weight.transpose(1, 2).flatten(0, 1) if conv.transposed else weight.flatten(1, 2),
        conv.weight,
    )
    settings: dict[str, Any] = {
        name: getattr(conv, name)[1:] for name in ("stride", "padding", "dilation", "output_padding")
    }
    result = _convolve_any(builder, images, replace(conv, weight=flat, **settings))
    _, outputs, *plane = result.shape
    by_depth = view(builder, result, (batch, count, outputs, product(tuple(plane))))
    return view(builder, permute(builder, by_depth, [0, 2, 1, 3]), (batch, outputs, count, *plane))


def _slices_under(conv: Filter, depth: int) -> torch.Tensor:
    """Returns the input slice that each depth of the result reads at each depth of the kernel.

    The index `depth` stands for a slice of zeros.
    """
    stride = conv.stride[0]
    padding = conv.padding[0]
    offsets = torch.arange(conv.weight.shape[2]) * conv.dilation[0]
    reach = int(offsets[-1])
    if conv.transposed:
        result_depth = (depth - 1) * stride - 2 * padding + reach + 1 + conv.output_padding[0]
        spaced = torch.arange(result_depth)[:, None] + padding - offsets
        indices = (spaced // stride).where(spaced % stride == 0, -1)
    else:
        indices = torch.arange(-padding, depth + padding - reach, stride)[:, None] + offsets
    return indices.where((indices >= 0) & (indices < depth), depth).int()


def _convolve_transposed_batch(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a transposed convolution of a batch by stacking its images, as `_convolve_batch` does.

    Rows of zeros keep each image's result clear of the next one's.
    """
    batch, channels, height, width = x.shape
    _FIXED_HEIGHT.require(isinstance(height, int))
    stride = conv.stride[0]
    padding = conv.padding[0]
    reach = conv.dilation[0] * (conv.weight.shape[2] - 1)
    # The height of one image's result, before its padding is removed.
    full_height = (bound(height) - 1) * stride + reach + 1 + conv.output_padding[0]
    # The rows from the start of one stacked image to the start of the next.
    pitch = ceil_div(full_height, stride)
    by_channel = permute(builder, pad(builder, x, [0, 0, 0, pitch - bound(height)]), [1, 0, 2, 3])
    stacked = pad(builder, view(builder, by_channel, (1, channels, batch * pitch, width)), [0, 0, 0, 1])
    unpadded = replace(conv, padding=[0, conv.padding[1]], output_padding=[0, conv.output_padding[1]])
    tall = _convolve(builder, stacked, unpadded)

    spare_rows = bound(tall.shape[2]) - bound(batch) * pitch * stride
    trimmed = take(builder, tall, 2, 0, -spare_rows)
    images = view(builder, trimmed, (tall.shape[1], batch, pitch * stride, tall.shape[3]))
    return permute(builder, take(builder, images, 2, padding, full_height - padding), [1, 0, 2, 3])


def as_2d(conv: Filter) -> Filter:
    """Turns a 1D convolution into a 2D one on an image of one row."""
    return replace(
        conv,
        weight=Weight.derive(lambda weight: weight.unsqueeze(2), conv.weight),
        stride=[1, *conv.stride],
        padding=[0, *conv.padding],
        dilation=[1, *conv.dilation],
        output_padding=[0, *conv.output_padding],
    )


def _convolve_batch(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a convolution of a batch.

    The shaders take one image, so the padded images are stacked into a tall one, and cut apart afterwards.
    """
    batch, channels, height, width = x.shape
    stride = conv.stride[0]
    padding = conv.padding[0]
    _FIXED_HEIGHT.require(isinstance(height, int) or stride == 1)
    # Each image must start on a row that the stride lands on.
    filler = -(bound(height) + 2 * padding) % stride
    pitch: Size = height + 2 * padding + filler
    by_channel = permute(builder, pad(builder, x, [0, 0, padding, padding + filler]), [1, 0, 2, 3])
    stacked = view(builder, by_channel, (1, channels, batch * pitch, width))
    tall = _convolve(builder, stacked, replace(conv, padding=[0, conv.padding[1]]))

    reach = conv.dilation[0] * (conv.weight.bounds[2] - 1)
    extended = pad(builder, tall, [0, 0, 0, reach // stride])
    images = view(builder, extended, (tall.shape[1], batch, pitch // stride, tall.shape[3]))
    # Drop the rows whose windows straddle two images.
    spare_rows = bound(pitch) // stride - ((bound(height) + 2 * padding - reach - 1) // stride + 1)
    return permute(builder, take(builder, images, 2, 0, -spare_rows or None), [1, 0, 2, 3])


def _convolve(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a 2D convolution of one image."""
    if conv.transposed:
        dense = undilated(merge_groups(conv, conv.groups))
        return _convolve_transposed(builder, x, _checked_for_nans(builder, conv, dense))
    if not window.is_depthwise(conv.weight, conv.groups):
        merged = _checked_for_nans(builder, conv, _with_supported_groups(conv))
        return _call_avoiding_adreno_fault(builder, x, merged)

    slice_steps = [1, 1]
    if not window.depthwise_can_stride(conv.weight, conv.stride, conv.dilation):
        # Convolve with a stride of 1, and slice the result.
        slice_steps = conv.stride
        conv = replace(_checked_for_nans(builder, conv, undilated(conv)), stride=[1, 1])
    if not window.depthwise_can_pad(x, conv.weight, conv.stride, conv.dilation):
        rows, columns = conv.padding
        x = pad(builder, x, [columns, columns, rows, rows])
        conv = replace(conv, padding=[0, 0])
    result = _call(builder, x, conv)
    for axis, step in enumerate(slice_steps, start=2):
        result = take(builder, result, axis, 0, None, step)
    return result


def _checked_for_nans(builder: Builder, original: Filter, equivalent: Filter) -> Filter:
    """Returns `equivalent`. If it is not the original, its weight has gained zeros, which spread a NaN."""
    if equivalent is not original:
        builder.may_misplace_nans()
    return equivalent


def _convolve_transposed(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Lowers a transposed convolution of one image, with neither groups nor dilation.

    A stride that the shader cannot divide by is widened to a power of two, and the gaps are cut out after.
    """
    inexact = [index for index, stride in enumerate(conv.stride) if not window.divides_exactly(stride)]
    if not inexact:
        return _call(builder, x, conv)
    builder.may_misplace_nans()
    spatial_axis = inexact[0]
    axis = spatial_axis + 2
    stride = conv.stride[spatial_axis]
    padding = conv.padding[spatial_axis]
    taps = conv.weight.shape[axis]
    reach = taps + conv.output_padding[spatial_axis]
    wide_stride = 1 << stride.bit_length()
    # The kernel is cut into blocks of one stride, and each block is padded to the wide stride.
    blocks = ceil_div(reach, stride)

    def widen(weight: torch.Tensor) -> torch.Tensor:
        rows = F.pad(weight.movedim(axis, -1), (0, blocks * stride - taps)).unflatten(-1, (blocks, stride))
        return F.pad(rows, (0, wide_stride - stride)).flatten(-2).movedim(-1, axis)

    def on_this_axis(settings: list[int], value: int) -> list[int]:
        return [*settings[:spatial_axis], value, *settings[spatial_axis + 1 :]]

    widened = replace(
        conv,
        weight=Weight.derive(widen, conv.weight),
        stride=on_this_axis(conv.stride, wide_stride),
        padding=on_this_axis(conv.padding, 0),
        output_padding=on_this_axis(conv.output_padding, 0),
    )
    gapped = _convolve_transposed(builder, x, widened)
    before = gapped.shape[1:axis]
    after = gapped.shape[axis + 1 :]
    result_blocks = x.shape[axis] - 1 + blocks
    kept = take(
        builder, view(builder, gapped, (*before, result_blocks, wide_stride, *after)), axis, 0, stride
    )
    result = view(builder, kept, (1, *before, result_blocks * stride, *after))
    spare = blocks * stride - reach + padding
    return take(builder, result, axis, padding, -spare or None)


def _call_avoiding_adreno_fault(builder: Builder, x: Operand, conv: Filter) -> Operand:
    """Calls the kernel, in two parts if an Adreno 8xx would get this many output channels wrong."""
    is_plain = window.is_plain(**vars(conv)) and not conv.scales
    if is_plain and builder.options.force_fp16 and Quirk.ALWAYS_IM2COL in builder.target.quirks:
        builder.approximate("on Mali its sums are float16 too: off by 2e-2 over 4,608 terms, against 1e-3")
    # The int8 kernel uses im2col for every convolution, whatever its window and dilation.
    uses_im2col = is_plain or (conv.scales and conv.groups == 1)
    is_at_risk = uses_im2col and conv.weight.shape[0] in ADRENO_FAULTY_OUTPUTS
    if not (is_at_risk and Quirk.UNSTEADY_PRODUCTS in builder.target.quirks):
        return _call(builder, x, conv)
    builder.notes.append("for Adreno 8xx it is two convolutions with fewer outputs; untested on the device")

    def channels_of(weight: Weight, part: slice) -> Weight:
        return Weight.derive(lambda values: values[part], weight)

    parts = [
        replace(
            conv,
            weight=channels_of(conv.weight, part),
            bias=conv.bias and channels_of(conv.bias, part),
            scales=conv.scales and channels_of(conv.scales, part),
        )
        for part in (slice(_ADRENO_CUT), slice(_ADRENO_CUT, None))
    ]
    return builder.call(CAT, [_call(builder, x, part) for part in parts], 1)


def _call(builder: Builder, x: Operand, conv: Filter) -> Operand:
    if conv.scales:
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
        result = convolve_with_integers(builder, x, conv.weight, conv.scales, conv.bias, conv.grid, *settings)
        return builder.call("aten.clamp.default", result, *conv.bounds) if conv.bounds else result
    return builder.call(
        window.CLAMPED_CONVOLUTION if conv.bounds else window.CONVOLUTION,
        x,
        conv.weight,
        conv.bias,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.transposed,
        conv.output_padding,
        conv.groups,
        *conv.bounds,
    )


def _with_supported_groups(conv: Filter) -> Filter:
    """Merges as few groups as give a convolution that the shader supports."""
    for count in (1, 2, 4):
        if conv.groups % count == 0:
            merged = merge_groups(conv, count)
            if window.can_group(merged.weight, merged.groups):
                return merged
    return merge_groups(conv, conv.groups)


def merge_groups(conv: Filter, count: int) -> Filter:
    """Merges every `count` groups into one, with zero weights between the channels of different groups."""
    if count == 1:
        return conv
    rows, columns, *taps = conv.weight.bounds
    _FEW_GROUPS.require(rows * columns * count * math.prod(taps) <= _LARGEST_MERGED_WEIGHT)

    def merge(weight: torch.Tensor) -> torch.Tensor:
        blocks = weight.reshape(conv.groups // count, count, rows // conv.groups, columns, *taps)
        merged = blocks.new_zeros(*blocks.shape[:3], count, columns, *taps)
        merged.diagonal(dim1=1, dim2=3).copy_(blocks.movedim(1, -1))
        return merged.view(rows, count * columns, *taps)

    return replace(conv, weight=Weight.derive(merge, conv.weight), groups=conv.groups // count)


def undilated(conv: Filter) -> Filter:
    """Writes the gaps of a dilation into the kernel, as zeros."""
    if conv.dilation == [1, 1]:
        return conv
    down, across = conv.dilation
    rows, columns, height, width = conv.weight.bounds

    def spread(weight: torch.Tensor) -> torch.Tensor:
        gapped = weight.new_zeros(rows, columns, (height - 1) * down + 1, (width - 1) * across + 1)
        gapped[:, :, ::down, ::across] = weight
        return gapped

    return replace(conv, weight=Weight.derive(spread, conv.weight), dilation=[1, 1])
