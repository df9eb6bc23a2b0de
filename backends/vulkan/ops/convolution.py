"""Convolutions. Each step here turns one that the shaders get wrong into an equal one that they get right."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels import window
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, unary
from ptekit.backends.vulkan.ops.builder import MISPLACES_NANS, Builder
from ptekit.backends.vulkan.ops.encoded import Encoded
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import pad, permute, take, view
from ptekit.backends.vulkan.ops.quantized import Grid, convolve_with_integers, grid_of
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.packed import integers_in
from ptekit.exir_ext.graph.operators import arguments, first_input
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.transforms.conv_clamp import CONVOLUTIONS, conv_with_clamp, convolution_arguments
from ptekit.exir_ext.verdict import Condition, Refusal

_CONSTANT_WEIGHT = Condition("its weight is computed, and the runtime takes only a constant")
_FIXED_DEPTH = Condition("a 3D convolution needs a fixed depth")
_FIXED_SETTINGS = Condition("its strides, paddings and groups must be fixed numbers")
_FIXED_HEIGHT = Condition("a strided or transposed convolution of a batch needs a fixed height")
_FEW_GROUPS = Condition("its groups are too many to merge for the shader")


@dataclass(frozen=True)
class Filter:
    """The arguments of `aten.convolution` after the input, in order, and then more."""

    weight: Weight
    bias: Weight | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    # Of a fused clamp.
    bounds: tuple[float, ...] = ()
    # For each output, if the weight is int8.
    scales: Weight | None = None
    # Of the input, if that is int8 too.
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
    graph: Builder,
    x: Operand,
    weight: Operand | Encoded,
    bias: Operand | None,
    *_: object,
    node: Node,
    shape: Shape,
) -> Operand:
    if not isinstance(weight, Weight | Encoded):
        raise Refusal(_CONSTANT_WEIGHT.reason)
    stride, padding, dilation, transposed, output_padding, groups = convolution_arguments(node)[3:]
    is_fixed = all(
        isinstance(number, int) for number in (*stride, *padding, *dilation, *output_padding, groups)
    )
    _FIXED_SETTINGS.require(is_fixed)
    args = arguments(node)
    bounds = (args["min"], args["max"]) if "min" in args else ()
    factors = None
    if isinstance(weight, Encoded):
        conv = Filter(weight.unscaled(), None, stride, padding, dilation, transposed, output_padding, groups)
        conv, factors = _with_small_weight(graph, x, conv, weight, grid_of(first_input(node)))
    else:
        conv = Filter(weight, None, stride, padding, dilation, transposed, output_padding, groups)
    if isinstance(bias, Weight) and conv.weight.dtype == torch.float16 and not factors:
        bias = bias.to(torch.float16) if _is_exact_in_half(bias) else bias
    is_fusable = isinstance(bias, Weight) and (bias.dtype == torch.float16) == (
        conv.weight.dtype == torch.float16
    )
    if not factors and (bias is None or (isinstance(bias, Weight) and is_fusable)):
        return view(graph, _convolve_any(graph, x, replace(conv, bias=bias, bounds=bounds)), shape)
    result = _convolve_any(graph, x, conv)
    for operation, term in ((multiply, factors), (add, bias)):
        result = (
            operation(graph, result, view(graph, term, (term.shape[0], *[1] * (result.rank - 2))))
            if term
            else result
        )
    return view(graph, unary(graph, "aten.clamp.default", result, *bounds) if bounds else result, shape)


def _is_exact_in_half(bias: Weight) -> bool:
    return not bias.is_known or bool(((values := bias.read()).half() == values).all())


def _with_small_weight(
    graph: Builder, x: Operand, conv: Filter, weight: Encoded, grid: Grid | None
) -> tuple[Filter, Weight | None]:
    """And what each output is still to be multiplied by, if anything."""
    if weight.scales is None:
        return conv, None
    if weight.groups > 1 or weight.is_transposed != conv.transposed:
        graph.notes.append("its scales are not one for each output, so its weight is stored in float32")
        return replace(conv, weight=weight.widened()), None
    if (
        x.is_static
        and conv.weight.rank < 5
        and not (weight.zeros or conv.transposed or window.is_depthwise(conv.weight, conv.groups))
    ):
        return replace(conv, scales=weight.scales.reshape((-1,)), grid=grid), None
    graph.notes.append("no int8 kernel fits it, so its integers are stored in float16, and scaled afterwards")

    def centred(values: torch.Tensor, zeros: torch.Tensor | int = 0) -> torch.Tensor:
        # Below 1, so that sums of them stay in float16's range.
        return ((integers_in(values) - zeros) / 256).half()

    halves = weight.in_shape(centred, *filter(None, (weight.values, weight.zeros)))
    copies = conv.groups if conv.transposed else 1
    return replace(conv, weight=halves), Weight.derive(
        lambda scales: 256 * scales.flatten().repeat(copies), weight.scales
    )


def _convolve_any(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """The result has a batch axis, and at least two of an image."""
    if x.rank < conv.weight.rank:
        x = view(graph, x, (1, *x.shape))
    if x.rank == 5:
        return _convolve_volume(graph, x, conv)
    if x.rank == 3:
        x, conv = view(graph, x, (*x.shape[:2], 1, x.shape[2])), _one_row_high(conv)
    if x.shape[0] == 1:
        return _convolve(graph, x, conv)
    return _transpose_batch(graph, x, conv) if conv.transposed else _convolve_batch(graph, x, conv)


def _convolve_volume(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """Each depth of the result is an image, whose channels are those of the slices under the kernel."""
    batch, channels, depth, height, width = x.shape
    _FIXED_DEPTH.require(isinstance(depth, int))
    sources = _slices_under(conv, bound(depth))
    count, taps = sources.shape
    planes = view(graph, x, (batch * channels, depth, height, width))
    if (sources == bound(depth)).any():
        planes = pad(graph, planes, [0, 0, 0, 0, 0, 1])
    picked = view(
        graph,
        index_select(graph, planes, 1, Weight.of(sources)),
        (batch, channels, count, taps * height * width),
    )
    images = view(
        graph, permute(graph, picked, [0, 2, 1, 3]), (batch * count, channels * taps, height, width)
    )
    flat = Weight.derive(
        lambda weight: weight.transpose(1, 2).flatten(0, 1) if conv.transposed else weight.flatten(1, 2),
        conv.weight,
    )
    settings: dict[str, Any] = {
        name: getattr(conv, name)[1:] for name in ("stride", "padding", "dilation", "output_padding")
    }
    result = _convolve_any(graph, images, replace(conv, weight=flat, **settings))
    _, outputs, *plane = result.shape
    by_depth = view(graph, result, (batch, count, outputs, product(tuple(plane))))
    return view(graph, permute(graph, by_depth, [0, 2, 1, 3]), (batch, outputs, count, *plane))


def _slices_under(conv: Filter, depth: int) -> torch.Tensor:
    """For each depth of the result, and each of the kernel. `depth` itself stands for a slice of zeros."""
    step, margin, offsets = (
        conv.stride[0],
        conv.padding[0],
        torch.arange(conv.weight.shape[2]) * conv.dilation[0],
    )
    reach = int(offsets[-1])
    if conv.transposed:
        spaced = (
            torch.arange((depth - 1) * step - 2 * margin + reach + 1 + conv.output_padding[0])[:, None]
            + margin
            - offsets
        )
        places = (spaced // step).where(spaced % step == 0, -1)
    else:
        places = torch.arange(-margin, depth + margin - reach, step)[:, None] + offsets
    return places.where((places >= 0) & (places < depth), depth).int()


def _transpose_batch(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """Like `_convolve_batch`. Rows of zeros keep each image's result clear of the next one's."""
    batch, channels, height, width = x.shape
    _FIXED_HEIGHT.require(isinstance(height, int))
    step, margin = conv.stride[0], conv.padding[0]
    whole = (
        (bound(height) - 1) * step
        + conv.dilation[0] * (conv.weight.shape[2] - 1)
        + 1
        + conv.output_padding[0]
    )
    pitch = -(-whole // step)
    apart = permute(graph, pad(graph, x, [0, 0, 0, pitch - bound(height)]), [1, 0, 2, 3])
    stacked = pad(graph, view(graph, apart, (1, channels, batch * pitch, width)), [0, 0, 0, 1])
    tall = _convolve(
        graph,
        stacked,
        replace(conv, padding=[0, conv.padding[1]], output_padding=[0, conv.output_padding[1]]),
    )
    spare = bound(tall.shape[2]) - bound(batch) * pitch * step
    cut = view(graph, take(graph, tall, 2, 0, -spare), (tall.shape[1], batch, pitch * step, tall.shape[3]))
    return permute(graph, take(graph, cut, 2, margin, whole - margin), [1, 0, 2, 3])


def _one_row_high(conv: Filter) -> Filter:
    return replace(
        conv,
        weight=Weight.derive(lambda weight: weight.unsqueeze(2), conv.weight),
        stride=[1, *conv.stride],
        padding=[0, *conv.padding],
        dilation=[1, *conv.dilation],
        output_padding=[0, *conv.output_padding],
    )


def _convolve_batch(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """The shaders take one image. So the padded images are stacked into a tall one, and cut apart after."""
    batch, channels, height, width = x.shape
    step, margin = conv.stride[0], conv.padding[0]
    _FIXED_HEIGHT.require(isinstance(height, int) or step == 1)
    # Each image must start on a row that the stride lands on.
    filler = -(bound(height) + 2 * margin) % step
    pitch: Size = height + 2 * margin + filler
    apart = permute(graph, pad(graph, x, [0, 0, margin, margin + filler]), [1, 0, 2, 3])
    tall = _convolve(
        graph,
        view(graph, apart, (1, channels, batch * pitch, width)),
        replace(conv, padding=[0, conv.padding[1]]),
    )

    reach = conv.dilation[0] * (conv.weight.bounds[2] - 1)
    whole = pad(graph, tall, [0, 0, 0, reach // step])
    cut = view(graph, whole, (tall.shape[1], batch, pitch // step, tall.shape[3]))
    # The rows whose windows straddle two images go.
    spare = bound(pitch) // step - ((bound(height) + 2 * margin - reach - 1) // step + 1)
    return permute(graph, take(graph, cut, 2, 0, -spare or None), [1, 0, 2, 3])


def _convolve(graph: Builder, x: Operand, conv: Filter) -> Operand:
    if conv.transposed:
        return _transpose(graph, x, _with_zeros(graph, conv, _undilated(_merge_groups(conv, conv.groups))))
    if not window.is_depthwise(conv.weight, conv.groups):
        return _call_steadily(graph, x, _with_zeros(graph, conv, _with_workable_groups(conv)))

    steps = [1, 1]
    if not window.depthwise_can_stride(conv.weight, conv.stride, conv.dilation):
        steps, conv = conv.stride, replace(_with_zeros(graph, conv, _undilated(conv)), stride=[1, 1])
    if not window.depthwise_can_pad(x, conv.weight, conv.stride, conv.dilation):
        rows, columns = conv.padding
        x, conv = pad(graph, x, [columns, columns, rows, rows]), replace(conv, padding=[0, 0])
    result = _call(graph, x, conv)
    for axis, step in enumerate(steps, start=2):
        result = take(graph, result, axis, 0, None, step)
    return result


def _with_zeros(graph: Builder, conv: Filter, equal: Filter) -> Filter:
    """Gives `equal`. Any zeros that its weight has gained would spread a NaN."""
    if equal is not conv:
        graph.may_misplace_nans()
    return equal


def _transpose(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """A stride that the shader cannot divide by becomes a power of two, and the gaps are cut out after."""
    if (
        at := next((at for at, step in enumerate(conv.stride) if not window.divides_exactly(step)), None)
    ) is None:
        return _call(graph, x, conv)
    graph.may_misplace_nans()
    axis, stride, padding = at + 2, conv.stride[at], conv.padding[at]
    taps, wide = conv.weight.shape[axis], 1 << stride.bit_length()
    rounds = -(-(taps + conv.output_padding[at]) // stride)

    def widen(weight: torch.Tensor) -> torch.Tensor:
        rows = F.pad(weight.movedim(axis, -1), (0, rounds * stride - taps)).unflatten(-1, (rounds, stride))
        return F.pad(rows, (0, wide - stride)).flatten(-2).movedim(-1, axis)

    changes: dict[str, Any] = {
        name: [value if index == at else old for index, old in enumerate(getattr(conv, name))]
        for name, value in (("stride", wide), ("padding", 0), ("output_padding", 0))
    }
    gapped = _transpose(graph, x, replace(conv, weight=Weight.derive(widen, conv.weight), **changes))
    before, after, steps = gapped.shape[1:axis], gapped.shape[axis + 1 :], x.shape[axis] - 1 + rounds
    kept = take(graph, view(graph, gapped, (*before, steps, wide, *after)), axis, 0, stride)
    whole = view(graph, kept, (1, *before, steps * stride, *after))
    return take(
        graph, whole, axis, padding, taps + conv.output_padding[at] - padding - rounds * stride or None
    )


def _call_steadily(graph: Builder, x: Operand, conv: Filter) -> Operand:
    """An Adreno 840's im2col has varied between runs with 168 to 192 outputs, and not with 160 or 200."""
    outputs, is_plain = conv.weight.shape[0], window.is_plain(**vars(conv)) and not conv.scales
    if is_plain and graph.options.force_fp16 and Quirk.ALWAYS_IM2COL in graph.target.quirks:
        graph.approximate("on Mali its sums are float16 too: off by 2e-2 over 4,608 terms, against 1e-3")
    # The int8 kernel gathers windows for any convolution, so there only the count of outputs can change.
    uses_im2col = is_plain or (conv.scales and conv.groups == 1)
    if not (uses_im2col and 160 < outputs < 200 and Quirk.UNSTEADY_PRODUCTS in graph.target.quirks):
        return _call(graph, x, conv)
    graph.notes.append("for Adreno 8xx it is two convolutions with fewer outputs; untested on the device")

    def half(weight: Weight, part: slice) -> Weight:
        return Weight.derive(lambda values: values[part], weight)

    halves = [
        replace(
            conv,
            weight=half(conv.weight, part),
            bias=conv.bias and half(conv.bias, part),
            scales=conv.scales and half(conv.scales, part),
        )
        for part in (slice(100), slice(100, None))
    ]
    return graph.call(CAT, [_call(graph, x, each) for each in halves], 1)


def _call(graph: Builder, x: Operand, conv: Filter) -> Operand:
    if conv.scales:
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
        result = convolve_with_integers(graph, x, conv.weight, conv.scales, conv.bias, conv.grid, *settings)
        return graph.call("aten.clamp.default", result, *conv.bounds) if conv.bounds else result
    *args, bounds, _, _ = vars(conv).values()
    return graph.call(window.CLAMPED_CONVOLUTION if bounds else window.CONVOLUTION, x, *args, *bounds)


def _with_workable_groups(conv: Filter) -> Filter:
    """Merges as few groups as make a convolution that the shader can do."""
    for count in (1, 2, 4):
        if conv.groups % count == 0:
            merged = _merge_groups(conv, count)
            if window.can_group(merged.weight, merged.groups):
                return merged
    return _merge_groups(conv, conv.groups)


def _merge_groups(conv: Filter, count: int) -> Filter:
    """Makes one group of each `count`, with zero weights between channels that were apart."""
    if count == 1:
        return conv
    rows, columns, *taps = conv.weight.bounds
    _FEW_GROUPS.require(rows * columns * count * math.prod(taps) <= 2**24)

    def merge(weight: torch.Tensor) -> torch.Tensor:
        blocks = weight.reshape(conv.groups // count, count, rows // conv.groups, columns, *taps)
        merged = blocks.new_zeros(*blocks.shape[:3], count, columns, *taps)
        merged.diagonal(dim1=1, dim2=3).copy_(blocks.movedim(1, -1))
        return merged.view(rows, count * columns, *taps)

    return replace(conv, weight=Weight.derive(merge, conv.weight), groups=conv.groups // count)


def _undilated(conv: Filter) -> Filter:
    """Writes the gaps of a dilation into the kernel, as zeros."""
    if conv.dilation == [1, 1]:
        return conv
    (down, across), (rows, columns, height, width) = conv.dilation, conv.weight.bounds

    def spread(weight: torch.Tensor) -> torch.Tensor:
        gapped = weight.new_zeros(rows, columns, (height - 1) * down + 1, (width - 1) * across + 1)
        gapped[:, :, ::down, ::across] = weight
        return gapped

    return replace(conv, weight=Weight.derive(spread, conv.weight), dilation=[1, 1])
