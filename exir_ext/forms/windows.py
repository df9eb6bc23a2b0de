"""Decompositions of max pooling with indices, of convolution with a computed weight, and of `fold`.

A tap is one element of a window. Each decomposition gathers its taps by a constant table of indices.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import decomposes

aten = torch.ops.aten

# The largest table of indices that a pooling may use.
_MAX_POOLING_INDICES = 2**20


class _Window(NamedTuple):
    """How a window slides along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """Returns the distance from the window's first tap to its last."""
        return self.dilation * (self.taps - 1)

    def output_size(self, size: int, *, ceil_mode: bool = False) -> int:
        rounding = self.stride - 1 if ceil_mode else 0
        return (size + 2 * self.padding - self.reach - 1 + rounding) // self.stride + 1


def _per_axis(setting: Sequence[int], rank: int) -> list[int]:
    """Repeats a setting that is given once for all axes."""
    return [*setting] * (rank // len(setting))


def _windows(
    rank: int, taps: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[_Window]:
    settings = [_per_axis(setting, rank) for setting in (taps, stride, padding, dilation)]
    return [_Window(*values) for values in zip(*settings, strict=True)]


def _static(sizes: Sequence[int]) -> Sequence[int]:
    """Returns the sizes, and declines the decomposition if any is dynamic."""
    assert all(isinstance(size, int) for size in sizes)
    return sizes


def _max_over_windows(x: Tensor, windows: Sequence[Sequence[Sequence[int]]]) -> tuple[Tensor, Tensor]:
    """Returns each window's maximum and its flat index.

    `windows[axis][number]` lists the positions that a window covers along one of the last axes of `x`.
    """
    rank = len(windows)
    output_shape = [len(axis_windows) for axis_windows in windows]
    # The table holds flat indices into `x`. Its first `rank` axes choose a window, and the others a tap.
    table = torch.zeros((), dtype=torch.int64)
    for axis, (axis_windows, size) in enumerate(zip(windows, x.shape[-rank:], strict=True)):
        longest = max(map(len, axis_windows))
        # A shorter window repeats its last position.
        positions = torch.tensor(
            [[window[min(tap, len(window) - 1)] for tap in range(longest)] for window in axis_windows]
        )
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = positions.shape
        table = table * size + positions.reshape(shape)
    assert table.numel() <= _MAX_POOLING_INDICES
    window_count = math.prod(output_shape)
    taps = table.numel() // window_count
    values, chosen_taps = x.flatten(-rank)[..., table.reshape(-1, taps)].max(-1)
    indices = table.flatten()[chosen_taps + torch.arange(window_count) * taps]
    return values.unflatten(-1, output_shape), indices.unflatten(-1, output_shape)


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    windows = []
    for size, count in zip(_static(x.shape[-len(sizes) :]), sizes, strict=True):
        starts = [number * size // count for number in range(count)]
        stops = [((number + 1) * size + count - 1) // count for number in range(count)]
        windows.append(list(map(range, starts, stops)))
    return _max_over_windows(x, windows)


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = _windows(rank, kernel_size, stride or kernel_size, padding, dilation)
    sizes = _static(x.shape[-rank:])
    covered = [
        _covered_positions(window, size, ceil_mode) for window, size in zip(windows, sizes, strict=True)
    ]
    return _max_over_windows(x, covered)


def _covered_positions(window: _Window, size: int, ceil_mode: bool) -> list[list[int]]:
    """Returns, for each step of a pooling window along an axis, the positions of its taps in the input."""
    covered = []
    for number in range(window.output_size(size, ceil_mode=ceil_mode)):
        start = number * window.stride - window.padding
        # With `ceil_mode`, a last window that starts in the padding is dropped.
        if start < size:
            taps = range(start, start + window.reach + 1, window.dilation)
            covered.append([position for position in taps if 0 <= position < size])
    return covered


decomposes(aten.max_pool2d_with_indices.default)(partial(_max_pool, 2))
decomposes(aten.max_pool3d_with_indices.default)(partial(_max_pool, 3))


@decomposes(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Computes a convolution as im2col and a matmul: each group's windows are the columns of a matrix."""
    rank = weight.dim() - 2
    windows = _windows(rank, _static(weight.shape[2:]), stride, padding, dilation)
    output_padding = _per_axis(output_padding, rank)
    _static(x.shape[1:])
    if transposed:
        spatial_axes = list(range(2, rank + 2))
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(spatial_axes)
    columns = x
    for axis, window in enumerate(windows, start=2):
        size = x.shape[axis]
        tap_offsets = torch.arange(window.taps)[:, None] * window.dilation
        if transposed:
            length = (size - 1) * window.stride - 2 * window.padding + window.reach + 1
            upsampled = torch.arange(length + output_padding[axis - 2]) + window.padding - tap_offsets.flip(0)
            positions = (upsampled // window.stride).where(upsampled % window.stride == 0, -1)
        else:
            starts = torch.arange(-window.padding, size + window.padding - window.reach, window.stride)
            positions = starts + tap_offsets
        # One appended slice of zeros stands for every position outside the input.
        zeros = torch.zeros_like(columns.narrow(axis, 0, 1))
        positions = positions.where((positions >= 0) & (positions < size), size)
        gathered = torch.cat([columns, zeros], axis).index_select(axis, positions.flatten())
        # The taps are merged into the channel axis.
        columns = gathered.unflatten(axis, positions.shape).movedim(axis, 2).flatten(1, 2)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    by_group = filters @ columns.flatten(2).unflatten(1, (groups, -1))
    result = by_group.flatten(1, 2).unflatten(2, columns.shape[2:])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


@decomposes(aten.col2im.default)
def _fold(
    x: Tensor,
    sizes: Sequence[int],
    taps: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """Computes `fold` axis by axis: each output position sums what every tap contributes to it."""
    windows = _windows(len(_static(sizes)), taps, stride, padding, dilation)
    counts = [window.output_size(size) for window, size in zip(windows, sizes, strict=True)]
    # Each spatial axis of this tensor is ordered by tap, and then by window.
    result = x.reshape(-1, *taps, *counts).transpose(2, 3).flatten(3).flatten(1, 2)
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True), start=1):
        tap = torch.arange(window.taps)[:, None]
        starts = torch.arange(size) + window.padding - tap * window.dilation
        contributes = (starts % window.stride == 0) & (starts >= 0) & (starts < count * window.stride)
        # A tap that contributes nothing reads one appended slice of zeros.
        positions = (tap * count + starts // window.stride).where(contributes, window.taps * count)
        padded = torch.cat([result, torch.zeros_like(result.narrow(axis, 0, 1))], axis)
        result = padded.index_select(axis, positions.flatten()).unflatten(axis, positions.shape).sum(axis)
    return result.reshape(*x.shape[:-2], -1, *sizes)
