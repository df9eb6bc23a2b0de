"""Decomposes smooth resizing. The weights are computed from the sizes, so those may be dynamic."""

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


def _cubic(distance: Tensor, a: float = -0.5) -> Tensor:
    """Evaluates Keys' cubic filter. The default `a` is the one that antialiasing and Pillow use."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = distance.clamp(max=2)
    return near.where(distance < 1, a * (far - 1) * (far - 2) * (far - 2))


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


def _interpolate(
    weigh: Callable[[Tensor], Tensor],
    radius: int,
    x: Tensor,
    sizes: Sequence[Any] | None,
    align_corners: bool,
    factors: Sequence[float] | None = None,
) -> Tensor:
    """Resizes a dynamic image one axis at a time, without antialiasing. A tap beyond it reads its edge.

    PyTorch's decomposition divides one size by another, and a delegate has no such numbers.
    """
    assert x.is_floating_point()
    old_sizes = x.shape[2:]
    if sizes is None:
        assert factors and all(factor == int(factor) for factor in factors)
        sizes = [old * int(factor) for old, factor in zip(old_sizes, factors, strict=True)]
    assert not all(isinstance(size, int) for size in (*old_sizes, *sizes))
    for axis, old, new in ((3, old_sizes[1], sizes[1]), (2, old_sizes[0], sizes[0])):
        stride, _ = _stride(old, new, None, align_corners, x.dtype)
        results = torch.arange(new).to(x.dtype)
        centres = results * stride if align_corners else (results + 0.5) * stride - 0.5
        last = size_as_float(old, x.dtype) - 1
        terms = []
        for offset in range(1 - radius, radius + 1):
            taps = centres.floor() + offset
            weights = weigh((taps - centres).abs())
            gathered = x.index_select(axis, taps.clamp(min=0).minimum(last).long())
            terms.append(gathered * (weights if axis == 3 else weights[:, None]))
        x = sum(terms[1:], terms[0])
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
decomposes(aten.upsample_bilinear2d.vec, needs_float32=True)(partial(_interpolate, _triangle, 1))
decomposes(aten.upsample_bicubic2d.vec, needs_float32=True)(
    partial(_interpolate, partial(_cubic, a=-0.75), 2)
)
