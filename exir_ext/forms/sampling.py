"""Samples an image between its pixels, by gathering each point's neighbours. `grid_sample` is here too."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import decomposes, largest, size_as_float
from ptekit.exir_ext.verdict import require

aten = torch.ops.aten

# Indices are computed in float32, which counts exactly up to here.
_MOST_PIXELS = 2**24
# The most elements in any one tensor of a decomposition, which is a gigabyte of float32.
_MOST_ELEMENTS = 2**28
# PyTorch's numbers for the interpolation modes and the padding modes of `grid_sample`.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# The parameter of Keys' cubic filter that `grid_sample` uses.
_KEYS = -0.75


class Tap(NamedTuple):
    """One of the neighbours, along an axis, of each point that is sampled."""

    position: Tensor
    weight: Tensor


def _tap_within(neighbour: Tensor, weight: Tensor | float, last: Tensor) -> Tap:
    """Moves a neighbour that is outside the image to its edge, with a weight of 0."""
    # Unlike a clamp, `where` also keeps a NaN from becoming an index.
    position = neighbour.where(neighbour > 0, 0.0).minimum(last)
    return Tap(position, (1 - (position - neighbour).abs().clamp(max=1)) * weight)


def linear_taps(points: Tensor, size: Any) -> list[Tap]:
    """Returns the two neighbours of points along an axis, beyond whose ends the image is zero."""
    last = size_as_float(size, points.dtype) - 1
    points = points.clamp(min=-1).minimum(last + 1)
    below = points.floor()
    fraction = points - below
    return [_tap_within(below, 1 - fraction, last), _tap_within(below + 1, fraction, last)]


def interpolate(pixels: Tensor, taps: Sequence[list[Tap]], inner_sizes: Sequence[Any]) -> Tensor:
    """Returns the weighted sum of each point's neighbours, as (image, channel, point).

    `pixels` is (image, channel, pixel). `taps` has the neighbours along each axis, in any one shape that
    starts with the image. `inner_sizes` has the image's size along each axis but the first.
    """
    images, channels, _ = pixels.shape
    strides = [size_as_float(math.prod(inner_sizes[axis:]), pixels.dtype) for axis in range(len(inner_sizes))]
    offsets = [
        [Tap(tap.position * stride, tap.weight) for tap in along_axis]
        for along_axis, stride in zip(taps, strides, strict=False)
    ]
    terms = []
    for first, *others in itertools.product(*offsets, taps[-1]):
        indices = sum((tap.position for tap in others), first.position).reshape(images, 1, -1).long()
        weights = math.prod((tap.weight for tap in others), start=first.weight).reshape(images, 1, -1)
        terms.append(pixels.gather(2, indices.expand(images, channels, -1)) * weights)
    return sum(terms[1:], terms[0])


def require_to_fit(*, pixels: Any, elements: Any) -> None:
    """Refuses a call that would index too many pixels, or need too large a tensor."""
    pixels = largest(pixels)
    elements = largest(elements)
    require(pixels <= _MOST_PIXELS, f"it samples from {pixels:,} pixels, and the limit is 2**24")
    require(elements <= _MOST_ELEMENTS, f"it needs a tensor of {elements:,} elements, and the limit is 2**28")


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, needs_float32=True)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes = x.shape[2:]
    require_to_fit(pixels=math.prod(sizes), elements=0)
    # A point's coordinates start with that of the last axis.
    coordinates = grid.flatten(1, -2).unbind(-1)[::-1]
    taps = [
        _grid_taps(along_axis, size, mode, padding, align_corners)
        for along_axis, size in zip(coordinates, sizes, strict=True)
    ]
    return interpolate(x.flatten(2), taps, sizes[1:]).reshape(*x.shape[:2], *grid.shape[1:-1])


def _grid_taps(coordinates: Tensor, size: Any, mode: int, padding: int, align_corners: bool) -> list[Tap]:
    length = size_as_float(size, coordinates.dtype)
    last = length - 1
    points = (coordinates + 1) * 0.5 * last if align_corners else ((coordinates + 1) * length - 1) * 0.5
    padded = _padding(padding, length, align_corners)
    if mode == _BILINEAR:
        return linear_taps(padded(points), size)
    if mode == _NEAREST:
        return [_tap_within(padded(points).round(), 1.0, last)]
    below = points.floor()
    fraction = points - below

    def near(distance: Tensor) -> Tensor:
        return ((_KEYS + 2) * distance - (_KEYS + 3)) * distance * distance + 1

    outer = _KEYS * fraction * (1 - fraction)
    weights = (outer * (1 - fraction), near(fraction), near(1 - fraction), outer * fraction)
    return [_tap_within(padded(below + step), weight, last) for step, weight in enumerate(weights, start=-1)]


def _padding(padding: int, length: Tensor, align_corners: bool) -> Callable[[Tensor], Tensor]:
    """Returns the function that moves a point into the image, unless the image is zero outside."""
    last = length - 1
    margin = 0.0 if align_corners else 0.5
    span = last.clamp(min=1) if align_corners else length
    period = 2 * span

    def clipped(points: Tensor) -> Tensor:
        return points.clamp(min=0).minimum(last)

    def reflected(points: Tensor) -> Tensor:
        distance = (points + margin).abs()
        within_period = distance - (distance / period).floor() * period
        return clipped(span - (within_period - span).abs() - margin)

    return {_ZEROS: lambda points: points, _BORDER: clipped, _REFLECTION: reflected}[padding]
