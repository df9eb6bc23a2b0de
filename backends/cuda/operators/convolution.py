"""Rewrites any convolution in terms of those that Inductor has Triton templates for: plain 2D and 3D."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.exir_ext.graph.operators import aten

CONVOLUTIONS = (aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)

# A tap is one position in the kernel. Beyond this many, a pointwise term for each takes too long to compile.
_MAX_DEPTHWISE_TAPS = 49


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
) -> Tensor:
    """Computes `aten.convolution`, or one of `conv1d`, `conv2d` and `conv3d`."""
    rank = weight.dim() - 2
    stride = _per_axis(stride, rank)
    padding = _per_axis(padding, rank)
    dilation = _per_axis(dilation, rank)
    output_padding = _per_axis(output_padding, rank)
    is_batched = input.dim() == weight.dim()
    x = input if is_batched else input[None]
    if transposed:
        x, weight = _untransposed(x, weight, stride, padding, dilation, output_padding, groups)
        stride = [1] * rank
        padding = [0] * rank

    if is_depthwise(weight, groups):
        result = _depthwise(_taps(x, weight, stride, padding, dilation), weight, bias)
    elif max(dilation) > 1:
        # This is im2col: with the taps side by side as channels, the convolution is 1x1.
        columns = torch.stack(_taps(x, weight, stride, padding, dilation), 2).flatten(1, 2)
        pointwise_weight = weight.reshape(len(weight), -1, *[1] * rank)
        result = _plain(columns, pointwise_weight, bias, stride=[1], padding=[0], groups=groups)
    else:
        result = _plain(x, weight, bias, stride, padding, groups)
    return result if is_batched else result[0]


def is_depthwise(weight: Tensor, groups: int) -> bool:
    """Says whether a convolution is computed as pointwise sums. The template would use one lane in 256."""
    return weight.shape[:2] == (groups, 1) and math.prod(weight.shape[2:]) <= _MAX_DEPTHWISE_TAPS


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    """Repeats a setting that was given once for all spatial axes."""
    return (list(values) * rank)[:rank]


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int
) -> Tensor:
    """Computes a convolution that is neither dilated nor transposed. A 1D one gets a height of 1."""
    if weight.dim() == 3:
        result = F.conv2d(x[:, :, None], weight[:, :, None], bias, (1, *stride), (0, *padding), groups=groups)
        return result[:, :, 0]
    convolve = F.conv2d if weight.dim() == 4 else F.conv3d
    return convolve(x, weight, bias, stride, padding, groups=groups)


def _taps(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Tensor]:
    """Returns, for each position in the kernel, the slice of the input that it multiplies."""
    x = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    slices_by_axis = []
    for kernel_size, step, gap in zip(weight.shape[2:], stride, dilation, strict=True):
        # Each slice stops short of the end by the room that the later taps need.
        slices_by_axis.append(
            [slice(tap * gap, (tap + 1 - kernel_size) * gap or None, step) for tap in range(kernel_size)]
        )
    return [x[:, :, *window] for window in itertools.product(*slices_by_axis)]


def _depthwise(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sums the weighted taps in float32."""
    per_channel = (-1, *[1] * (weight.dim() - 2))
    factors = weight.flatten(1).float().unbind(1)
    terms = [tap.float() * factor.reshape(per_channel) for tap, factor in zip(taps, factors, strict=True)]
    if bias is not None:
        terms.append(bias.float().reshape(per_channel))
    return sum(terms[1:], terms[0]).to(weight.dtype)


def _untransposed(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    """Returns the input and weight of the plain convolution that equals a transposed one.

    The input is spread out with zeros and padded, and the kernel is flipped.
    """
    margins: list[int] = []
    for index, step in enumerate(stride):
        axis = 2 + index
        # Put `step - 1` zeros after each element.
        later_axes = x.dim() - axis - 1
        x = F.pad(x.unsqueeze(axis + 1), [0, 0] * later_axes + [0, step - 1])
        x = x.flatten(axis, axis + 1)
        margin = dilation[index] * (weight.shape[axis] - 1) - padding[index]
        margins = [margin, margin + output_padding[index] - (step - 1), *margins]
    outputs_first = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return F.pad(x, margins), outputs_first.flip(list(range(2, weight.dim())))
