"""Decomposes antialiased resizing. The weights are computed from the sizes, so those may be dynamic."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import decomposes, largest, size_as_float

aten = torch.ops.aten


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Evaluates Keys' cubic filter with a = -1/2, which is also Pillow's."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = distance.clamp(max=2)
    return near.where(distance < 1, -0.5 * (far - 1) * (far - 2) * (far - 2))


def _resize(
    weigh: Callable[[Tensor], Tensor],
    radius: int,
    x: Tensor,
    sizes: Sequence[Any],
    align_corners: bool,
    height_factor: float | None = None,
    width_factor: float | None = None,
) -> Tensor:
    """Resizes one axis at a time, with a filter that is zero beyond `radius` and widens when it shrinks."""
    assert x.is_floating_point()
    for axis, new, factor in ((3, sizes[1], width_factor), (2, sizes[0], height_factor)):
        old = x.shape[axis]
        if isinstance(old, int) and isinstance(new, int) and old == new:
            continue
        stride, largest_stride = _stride(old, new, factor, align_corners, x.dtype)
        spread = stride.clamp(min=1)
        centres = (torch.arange(new).to(x.dtype) + 0.5) * stride
        tap_count = min(math.ceil(2 * radius * max(largest_stride, 1)) + 1, largest(old))
        first_taps = (centres - spread * radius + 0.5).floor().clamp(min=0)
        taps = first_taps + torch.arange(tap_count).to(x.dtype)[:, None]
        nearest = taps.minimum(size_as_float(old, x.dtype) - 1)
        # A tap beyond the image reads the edge, with a weight of 0.
        weights = weigh(((taps - centres + 0.5) / spread).abs()) * (1 - (taps - nearest)).clamp(min=0)
        weights = weights / weights.sum(0)
        gathered = x.index_select(axis, nearest.flatten().long()).unflatten(axis, taps.shape)
        x = (gathered * (weights if axis == 3 else weights[..., None])).sum(axis)
    return x


def _stride(
    old: Any, new: Any, factor: float | None, align_corners: bool, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """Returns the distance in the input between neighbouring results, and an upper bound on it."""
    old_length = size_as_float(old, dtype)
    new_length = size_as_float(new, dtype)
    # A dynamic result may be as short as 1, unless a factor ties it to the input.
    shortest = new if isinstance(new, int) else 1
    if align_corners:
        stride = (old_length - 1) / (new_length - 1).clamp(min=1) * (new_length - 1).clamp(max=1)
        largest_stride = largest(old) / max(shortest - 1, 1)
    elif factor:
        stride = torch.full((1,), 1 / factor, dtype=dtype)
        largest_stride = 1 / factor
    else:
        stride = old_length / new_length
        largest_stride = largest(old) / shortest
    # PyTorch leaves an axis alone if it keeps its size, whatever the factor.
    return stride.where(old_length != new_length, 1.0), largest_stride


decomposes(aten._upsample_bilinear2d_aa.default, needs_float32=True)(partial(_resize, _triangle, 1))
decomposes(aten._upsample_bicubic2d_aa.default, needs_float32=True)(partial(_resize, _cubic, 2))
