"""Pools that give their indices, convolutions whose weight is computed, and `fold`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import form_of

aten = torch.ops.aten


def _largest_in(x: Tensor, windows: Sequence[Sequence[Sequence[int]]]) -> tuple[Tensor, Tensor]:
    """`windows` has, for each of the last axes, the places of each window. Short ones repeat their last."""
    rank, counts, table = len(windows), [len(each) for each in windows], torch.zeros((), dtype=torch.int64)
    for axis, (own, size) in enumerate(zip(windows, x.shape[-rank:], strict=True)):
        longest = max(map(len, own))
        places = torch.tensor(
            [[window[min(tap, len(window) - 1)] for tap in range(longest)] for window in own]
        )
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = places.shape
        table = table * size + places.reshape(shape)
    assert table.numel() <= 2**20
    taps = table.numel() // math.prod(counts)
    values, chosen = x.flatten(-rank)[..., table.reshape(-1, taps)].max(-1)
    indices = table.flatten()[chosen + torch.arange(math.prod(counts)) * taps]
    return values.unflatten(-1, counts), indices.unflatten(-1, counts)


@form_of(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    pairs = zip(_fixed(x.shape[-len(sizes) :]), sizes, strict=True)
    return _largest_in(
        x, [[range(at * old // new, -(-(at + 1) * old // new)) for at in range(new)] for old, new in pairs]
    )


def _fixed(sizes: Sequence[int]) -> Sequence[int]:
    assert all(isinstance(size, int) for size in sizes)
    return sizes


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    settings = (
        [*each] * (rank // len(each)) for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    windows = []
    for size, length, step, margin, gap in zip(_fixed(x.shape[-rank:]), *settings, strict=True):
        count = (size + 2 * margin - gap * (length - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        starts = (start for start in range(-margin, count * step - margin, step) if start < size)
        windows.append(
            [[at for at in range(start, start + gap * length, gap) if 0 <= at < size] for start in starts]
        )
    return _largest_in(x, windows)


form_of(aten.max_pool2d_with_indices.default)(partial(_max_pool, 2))
form_of(aten.max_pool3d_with_indices.default)(partial(_max_pool, 3))


@form_of(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    """Each group's windows are the columns of a matrix."""
    taps, rank = _fixed(weight.shape[2:]), weight.dim() - 2
    stride, padding, dilation, extra = (
        [*each] * (rank // len(each)) for each in (stride, padding, dilation, extra)
    )
    _fixed(x.shape[1:])
    if transposed:
        weight = (
            weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, rank + 2)))
        )
    columns = x
    for axis, (length, step, margin, gap) in enumerate(zip(taps, stride, padding, dilation, strict=True), 2):
        size, offsets = x.shape[axis], torch.arange(length)[:, None] * gap
        if transposed:
            spaced = (
                torch.arange((size - 1) * step - 2 * margin + gap * (length - 1) + 1 + extra[axis - 2])
                + margin
                - offsets.flip(0)
            )
            places = (spaced // step).where(spaced % step == 0, -1)
        else:
            places = torch.arange(-margin, size + margin - gap * (length - 1), step) + offsets
        # One more place, of zeros, stands for all outside. The taps join the channels.
        outside = torch.zeros_like(columns.narrow(axis, 0, 1))
        places = places.where((places >= 0) & (places < size), size)
        picked = torch.cat([columns, outside], axis).index_select(axis, places.flatten())
        columns = picked.unflatten(axis, places.shape).movedim(axis, 2).flatten(1, 2)
    products = weight.reshape(groups, len(weight) // groups, -1) @ columns.flatten(2).unflatten(
        1, (groups, -1)
    )
    result = products.flatten(1, 2).unflatten(2, columns.shape[2:])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


@form_of(aten.col2im.default)
def _fold(x: Tensor, sizes: Any, taps: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """Along each axis, a place adds up what each tap has for it."""
    settings = list(zip(_fixed(sizes), taps, dilation, padding, stride, strict=True))
    counts = [
        (size + 2 * margin - gap * (length - 1) - 1) // step + 1
        for size, length, gap, margin, step in settings
    ]
    # Each axis has its taps in turn, and each tap all its windows.
    result = x.reshape(-1, *taps, *counts).transpose(2, 3).flatten(3).flatten(1, 2)
    for axis, (count, (size, length, gap, margin, step)) in enumerate(zip(counts, settings, strict=True), 1):
        tap = torch.arange(length)[:, None]
        starts = torch.arange(size) + margin - tap * gap
        is_read = (starts % step == 0) & (starts >= 0) & (starts < count * step)
        places = (tap * count + starts // step).where(is_read, length * count)
        padded = torch.cat([result, torch.zeros_like(result.narrow(axis, 0, 1))], axis)
        result = padded.index_select(axis, places.flatten()).unflatten(axis, places.shape).sum(axis)
    return result.reshape(*x.shape[:-2], -1, *sizes)
