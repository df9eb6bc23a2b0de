"""Pooling and upsampling. An operator that has no shader is computed one axis at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ir.storage import ceil_div
from ptekit.backends.vulkan.kernels.window import MAX_POOL
from ptekit.backends.vulkan.ops.arithmetic import divide
from ptekit.backends.vulkan.ops.builder import Builder, overridable
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.matmul import linear
from ptekit.backends.vulkan.ops.movement import cat, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import Condition

_FIXED_IMAGE = Condition("the sizes of its image must be fixed")
_WINDOWS_ON_IMAGE = Condition("a window lies wholly in the padding")

# A PyTorch function that is linear, and that acts on the last of three axes.
LinearMap = Callable[[torch.Tensor], torch.Tensor]

# One matmul of `map_along` reads about this many positions of a long axis.
_BLOCK_WIDTH = 256
_PLANE = range(-2, 0)
_VOLUME = range(-3, 0)
_ADAPTIVE_IN_3D = (
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool3d.default,
    aten.adaptive_max_pool3d.default,
)


@lowers(aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
@overridable
def max_pool(
    builder: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Operand:
    settings = map(_per_axis, (window, stride or window, padding, dilation))
    return builder.call(MAX_POOL, x, *settings, ceil_mode)


@lowers(aten.avg_pool2d.default)
@overridable
def average_pool(
    builder: Builder, x: Operand, window: list[int], stride: list[int], padding: list[int], *rest: object
) -> Operand:
    return builder.call(
        "aten.avg_pool2d.default", x, *map(_per_axis, (window, stride or window, padding)), *rest
    )


@lowers(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default, given=[_FIXED_IMAGE])
@lowers(aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool3d.default, given=[_FIXED_IMAGE])
def adaptive_average_pool(
    builder: Builder, x: Operand, _: list[Size], *, op: OpOverload, shape: Shape
) -> Operand:
    axes = _image_axes(op)
    if all(shape[axis] == 1 for axis in axes):
        return reduce(builder, MEAN, x, axes)
    sizes = [_lengths(x, shape, axis) for axis in axes]
    if len(axes) == 2 and all(old % new == 0 for old, new in sizes):
        window = [old // new for old, new in sizes]
        if window == [1, 1]:
            return x
        # There is no padding, no ceil mode and no divisor.
        return average_pool(builder, x, window, window, [0], False, True, None)
    for axis, (_old, new) in zip(axes, sizes, strict=True):
        x = map_along(builder, x, axis, _as_linear_map(aten.adaptive_avg_pool2d, [1, new]))
    return x


@lowers(aten.avg_pool3d.default, given=[_FIXED_IMAGE])
def average_pool_3d(
    builder: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Operand:
    for axis in _VOLUME:
        length, step, margin = (_per_axis(values, 3)[axis] for values in (window, stride or window, padding))
        _FIXED_IMAGE.require(isinstance(x.shape[axis], int))
        # With a divisor, each axis is only summed, and the division is done once at the end.
        axis_divisor = 1 if divisor else divisor
        settings = [1, length], [1, step], [0, margin], ceil_mode, counts_padding, axis_divisor
        x = map_along(builder, x, axis, _as_linear_map(aten.avg_pool2d, *settings))
    return divide(builder, x, divisor) if divisor else x


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default, given=[_FIXED_IMAGE])
def adaptive_max_pool(
    builder: Builder, x: Operand, _: list[Size], *, op: OpOverload, shape: Shape
) -> Operand:
    for axis in _image_axes(op):
        if shape[axis] == 1:
            x = reduce(builder, MAX, x, [axis])
        else:
            old, new = _lengths(x, shape, axis)
            windows = [range(index * old // new, ceil_div((index + 1) * old, new)) for index in range(new)]
            x = _window_maxima(builder, x, axis, windows)
    return x


@lowers(
    aten.max_pool3d.default, aten.max_pool3d_with_indices.default, given=[_FIXED_IMAGE, _WINDOWS_ON_IMAGE]
)
def max_pool_3d(
    builder: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    _: bool,
    *,
    shape: Shape,
) -> Operand:
    for axis in _VOLUME:
        length, step, margin, gap = (
            _per_axis(values, 3)[axis] for values in (window, stride or window, padding, dilation)
        )
        old, new = _lengths(x, shape, axis)
        windows = []
        for index in range(new):
            start = index * step - margin
            windows.append([tap for tap in range(start, start + gap * length, gap) if 0 <= tap < old])
        x = _window_maxima(builder, x, axis, windows)
    return x


def _window_maxima(builder: Builder, x: Operand, axis: int, windows: Sequence[Sequence[int]]) -> Operand:
    """Returns the maximum over each window of positions. A short window repeats its last position."""
    _WINDOWS_ON_IMAGE.require(all(windows))
    longest = max(map(len, windows))
    positions = [window[min(tap, len(window) - 1)] for window in windows for tap in range(longest)]
    rows = transpose(builder, x, axis, -1)
    taps = index_select(builder, rows, -1, Weight.of(torch.tensor(positions, dtype=torch.int32)))
    largest = reduce(
        builder, MAX, view(builder, taps, (product(rows.shape[:-1]), len(windows), longest)), [-1]
    )
    return transpose(builder, view(builder, largest, (*rows.shape[:-1], len(windows))), axis, -1)


def _image_axes(op: OpOverload) -> range:
    return _VOLUME if op in _ADAPTIVE_IN_3D else _PLANE


def _lengths(x: Operand, shape: Shape, axis: int) -> tuple[int, int]:
    """Returns the length of an axis in the input and in the result. Both must be fixed."""
    old = x.shape[axis]
    new = shape[axis]
    _FIXED_IMAGE.require(isinstance(old, int) and isinstance(new, int))
    return bound(old), bound(new)


@lowers(aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec, given=[_FIXED_IMAGE])
def upsample(
    builder: Builder, x: Operand, sizes: list[Size] | None, *settings: Any, op: OpOverload, shape: Shape
) -> Operand:
    """Lowers nearest and bilinear upsampling, mostly without the runtime's shaders.

    Its nearest shader rounds unlike PyTorch, and its bilinear shader ignores a given scale.
    """
    # Only the bilinear operator has `align_corners`, so this list is empty for the other.
    *align_corners, scales = settings
    is_bilinear = bool(align_corners)
    height, new_height = _lengths(x, shape, -2)
    width, new_width = _lengths(x, shape, -1)
    is_plain_scale = scales is None or (height * scales[0], width * scales[1]) == (new_height, new_width)
    # Around a NaN, the shader reads other neighbours than eager does.
    suits_shader = is_plain_scale and 1 not in (new_height, new_width) and not builder.sensitivity.keeps_nans
    if is_bilinear and suits_shader:
        return builder.call(str(op), x, [new_height, new_width], *align_corners, None)
    for axis, old, new in ((-2, height, new_height), (-1, width, new_width)):
        # PyTorch's own operator is run on one axis, to learn what each result reads.
        if is_bilinear:
            axis_sizes = None if scales else [new]
            axis_scales = scales and [scales[axis]]
            resize = _as_linear_map(aten.upsample_linear1d.vec, axis_sizes, *align_corners, axis_scales)
            x = map_along(builder, x, axis, resize)
        else:
            axis_sizes = None if scales else [1, new]
            axis_scales = scales and [1.0, scales[axis]]
            ramp = torch.arange(float(old)).view(1, 1, 1, old)
            positions = op(ramp, axis_sizes, axis_scales).flatten().int()
            x = index_select(builder, x, axis, Weight.of(positions))
    return x


@lowers(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default, given=[_FIXED_IMAGE])
def antialiased_resize(
    builder: Builder,
    x: Operand,
    _: list[Size],
    align_corners: bool,
    *scales: float | None,
    op: OpOverload,
    shape: Shape,
) -> Operand:
    for axis in reversed(_PLANE):
        old, new = _lengths(x, shape, axis)
        if old != new:
            resize = partial(_resize_rows, op, new, align_corners, scales[axis])
            x = map_along(builder, x, axis, resize)
    return x


def _resize_rows(
    op: OpOverload, size: int, align_corners: bool, scale: float | None, rows: torch.Tensor
) -> torch.Tensor:
    return op(rows[None], [1, size], align_corners, None, scale)[0]


@overridable
def map_along(builder: Builder, x: Operand, axis: int, linear_map: LinearMap) -> Operand:
    """Applies a linear map to one axis of fixed size, as a matmul.

    The matrix of a resize or a pool is zero outside a band. On a long axis, each block of results is
    therefore computed from just the positions that it reads, and the cost grows linearly.
    """
    matrix = impulse_responses(linear_map, bound(x.shape[axis]), 1.0).T
    rows = transpose(builder, x, axis, -1)
    new, old = matrix.shape
    if old <= 2 * _BLOCK_WIDTH:
        return transpose(builder, linear(builder, rows, Weight.of(matrix)), axis, -1)
    parts = []
    for block in matrix.split(ceil_div(new * _BLOCK_WIDTH, old)):
        read = block.any(0).nonzero().flatten().tolist() or [0]
        start = read[0]
        end = read[-1] + 1
        parts.append(
            linear(builder, take(builder, rows, -1, start, end), Weight.of(block[:, start:end].clone()))
        )
    joined = cat(builder, parts, -1, dtype=torch.float32, shape=(*rows.shape[:-1], new))
    return transpose(builder, joined, axis, -1)


def impulse_responses(linear_map: LinearMap, length: int, impulse: float) -> torch.Tensor:
    """Returns a matrix whose row i is the map's response to an impulse of this height at position i."""
    impulses = torch.full((length,), impulse).diag()
    return linear_map(impulses[:, None])[:, 0]


def _as_linear_map(op: Callable[..., torch.Tensor], *settings: object) -> LinearMap:
    return lambda image: op(image, *settings)


def _per_axis(values: list[int] | int, rank: int = 2) -> list[int]:
    values = values if isinstance(values, list) else [values]
    return values * rank if len(values) == 1 else values
