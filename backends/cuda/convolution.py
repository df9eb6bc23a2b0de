"""Rewrites any convolution as those that Inductor has Triton templates for: plain ones, in 2D and 3D."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Beyond this, one pointwise term per tap takes too long to compile.
_MOST_DEPTHWISE_TAPS = 49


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
    rank = weight.dim() - 2
    stride, padding, dilation, output_padding = (
        (list(values) * rank)[:rank] for values in (stride, padding, dilation, output_padding)
    )
    x = input if input.dim() == weight.dim() else input[None]
    if transposed:
        x, weight = _untransposed(x, weight, stride, padding, dilation, output_padding, groups)
        stride, padding = [1] * rank, [0] * rank

    if is_depthwise(weight, groups):
        result = _depthwise(_taps(x, weight, stride, padding, dilation), weight, bias)
    elif max(dilation) > 1:
        # With the taps laid side by side as channels, it is a 1x1 convolution.
        columns = torch.stack(_taps(x, weight, stride, padding, dilation), 2).flatten(1, 2)
        result = _plain(columns, weight.reshape(len(weight), -1, *[1] * rank), bias, [1], [0], groups)
    else:
        result = _plain(x, weight, bias, stride, padding, groups)
    return result if input.dim() == weight.dim() else result[0]


def is_depthwise(weight: Tensor, groups: int) -> bool:
    """The template would use one lane in 256 for such a convolution."""
    return weight.shape[:2] == (groups, 1) and math.prod(weight.shape[2:]) <= _MOST_DEPTHWISE_TAPS


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int
) -> Tensor:
    if weight.dim() == 3:
        return F.conv2d(x[:, :, None], weight[:, :, None], bias, (1, *stride), (0, *padding), 1, groups)[
            :, :, 0
        ]
    return (F.conv2d if weight.dim() == 4 else F.conv3d)(x, weight, bias, stride, padding, 1, groups)


def _taps(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Tensor]:
    """For each position in the kernel, the inputs that it multiplies."""
    x = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    axes = [
        [slice(tap * gap, (tap + 1 - taps) * gap or None, step) for tap in range(taps)]
        for taps, step, gap in zip(weight.shape[2:], stride, dilation, strict=True)
    ]
    return [x[:, :, *window] for window in itertools.product(*axes)]


def _depthwise(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    per_channel = (-1, *[1] * (weight.dim() - 2))
    factors = weight.flatten(1).float().unbind(1)
    terms = [tap.float() * factor.reshape(per_channel) for tap, factor in zip(taps, factors, strict=True)]
    terms += [] if bias is None else [bias.float().reshape(per_channel)]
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
    """A transposed convolution is a plain one, with a mirrored kernel, over inputs spread out with zeros."""
    margins: list[int] = []
    for index, step in enumerate(stride):
        axis = 2 + index
        x = F.pad(x.unsqueeze(axis + 1), [0, 0] * (x.dim() - axis - 1) + [0, step - 1]).flatten(
            axis, axis + 1
        )
        margin = dilation[index] * (weight.shape[axis] - 1) - padding[index]
        margins = [margin, margin + output_padding[index] - (step - 1), *margins]
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return F.pad(x, margins), swapped.flip(list(range(2, weight.dim())))
