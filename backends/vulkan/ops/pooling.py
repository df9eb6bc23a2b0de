"""Pools and resampling. Those without a shader are done one axis at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.window import MAX_POOL
from ptekit.backends.vulkan.ops.arithmetic import divide
from ptekit.backends.vulkan.ops.builder import Builder, overridable
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.matrix import linear
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import Condition

_FIXED_IMAGE = Condition("the sizes of its image must be fixed")
_WINDOWS_ON_IMAGE = Condition("a window lies wholly in the padding")

# A linear map, as PyTorch applies it to the last of three axes.
Mixer = Callable[[torch.Tensor], torch.Tensor]

_PLANE, _VOLUME = range(-2, 0), range(-3, 0)
_ADAPTIVE_IN_3D = (
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool3d.default,
    aten.adaptive_max_pool3d.default,
)


@lowers(aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
@overridable
def max_pool(
    graph: Builder,
    x: Operand,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Operand:
    settings = map(_per_axis, (window, stride or window, padding, dilation))
    return graph.call(MAX_POOL, x, *settings, ceil_mode)


@lowers(aten.avg_pool2d.default)
@overridable
def average_pool(
    graph: Builder, x: Operand, window: list[int], stride: list[int], padding: list[int], *rest: object
) -> Operand:
    return graph.call(
        "aten.avg_pool2d.default", x, *map(_per_axis, (window, stride or window, padding)), *rest
    )


@lowers(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default, given=[_FIXED_IMAGE])
@lowers(aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool3d.default, given=[_FIXED_IMAGE])
def adaptive_average_pool(
    graph: Builder, x: Operand, _: list[Size], *, op: OpOverload, shape: Shape
) -> Operand:
    axes = _image_axes(op)
    if all(shape[axis] == 1 for axis in axes):
        return reduce(graph, MEAN, x, axes)
    sizes = [_lengths(x, shape, axis) for axis in axes]
    if len(axes) == 2 and all(old % new == 0 for old, new in sizes):
        window = [old // new for old, new in sizes]
        return x if window == [1, 1] else average_pool(graph, x, window, window, [0], False, True, None)
    for axis, (_old, new) in zip(axes, sizes, strict=True):
        x = mix_along(graph, x, axis, _with_settings(aten.adaptive_avg_pool2d, [1, new]))
    return x


@lowers(aten.avg_pool3d.default, given=[_FIXED_IMAGE])
def average_pool_3d(
    graph: Builder,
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
        settings = [1, length], [1, step], [0, margin], ceil_mode, counts_padding, divisor and 1
        x = mix_along(graph, x, axis, _with_settings(aten.avg_pool2d, *settings))
    return divide(graph, x, divisor) if divisor else x


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default, given=[_FIXED_IMAGE])
def adaptive_max_pool(graph: Builder, x: Operand, _: list[Size], *, op: OpOverload, shape: Shape) -> Operand:
    for axis in _image_axes(op):
        if shape[axis] == 1:
            x = reduce(graph, MAX, x, [axis])
        else:
            old, new = _lengths(x, shape, axis)
            x = _largest(
                graph, x, axis, [range(at * old // new, -(-(at + 1) * old // new)) for at in range(new)]
            )
    return x


@lowers(
    aten.max_pool3d.default, aten.max_pool3d_with_indices.default, given=[_FIXED_IMAGE, _WINDOWS_ON_IMAGE]
)
def max_pool_3d(
    graph: Builder,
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
        taps = [range(at * step - margin, at * step - margin + gap * length, gap) for at in range(new)]
        x = _largest(graph, x, axis, [[tap for tap in each if 0 <= tap < old] for each in taps])
    return x


def _largest(graph: Builder, x: Operand, axis: int, windows: Sequence[Sequence[int]]) -> Operand:
    """The maximum over each window of positions. Short ones repeat their last, which changes nothing."""
    _WINDOWS_ON_IMAGE.require(all(windows))
    longest = max(map(len, windows))
    positions = [window[min(tap, len(window) - 1)] for window in windows for tap in range(longest)]
    rows = transpose(graph, x, axis, -1)
    taps = index_select(graph, rows, -1, Weight.of(torch.tensor(positions, dtype=torch.int32)))
    largest = reduce(graph, MAX, view(graph, taps, (product(rows.shape[:-1]), len(windows), longest)), [-1])
    return transpose(graph, view(graph, largest, (*rows.shape[:-1], len(windows))), axis, -1)


def _image_axes(op: OpOverload) -> range:
    return _VOLUME if op in _ADAPTIVE_IN_3D else _PLANE


def _lengths(x: Operand, shape: Shape, axis: int) -> tuple[int, int]:
    """Before and after."""
    old, new = x.shape[axis], shape[axis]
    _FIXED_IMAGE.require(isinstance(old, int) and isinstance(new, int))
    return bound(old), bound(new)


@lowers(aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec, given=[_FIXED_IMAGE])
def upsample(
    graph: Builder, x: Operand, sizes: list[Size] | None, *settings: Any, op: OpOverload, shape: Shape
) -> Operand:
    """The runtime's nearest shader rounds unlike PyTorch, and its bilinear one ignores a given scale."""
    *align_corners, scales = settings
    (height, new_height), (width, new_width) = (_lengths(x, shape, axis) for axis in (-2, -1))
    is_plain_scale = scales is None or (height * scales[0], width * scales[1]) == (new_height, new_width)
    # Around a NaN, the shader reads other neighbours than eager does.
    suits_shader = is_plain_scale and 1 not in (new_height, new_width) and not graph.sensitivity.keeps_nans
    if align_corners and suits_shader:
        return graph.call(str(op), x, [new_height, new_width], *align_corners, None)
    for axis, old, new in ((-2, height, new_height), (-1, width, new_width)):
        # PyTorch itself shows what happens to one axis.
        if align_corners:
            along = (None if scales else [new], *align_corners, scales and [scales[axis]])
            x = mix_along(graph, x, axis, _with_settings(aten.upsample_linear1d.vec, *along))
        else:
            along = (None if scales else [1, new], scales and [1.0, scales[axis]])
            positions = op(torch.arange(float(old)).view(1, 1, 1, old), *along).flatten().int()
            x = index_select(graph, x, axis, Weight.of(positions))
    return x


@overridable
def mix_along(graph: Builder, x: Operand, axis: int, mixer: Mixer) -> Operand:
    """Applies a linear map to one axis, of fixed size."""
    responses = responses_of(mixer, bound(x.shape[axis]), 1.0)
    return transpose(graph, linear(graph, transpose(graph, x, axis, -1), Weight.of(responses.T)), axis, -1)


def responses_of(mixer: Mixer, length: int, impulse: float) -> torch.Tensor:
    """Row i is what the map makes of zeros that have the impulse at position i."""
    impulses = torch.full((length,), impulse).diag()
    return mixer(impulses[:, None])[:, 0]


def _with_settings(op: Callable[..., torch.Tensor], *settings: object) -> Mixer:
    return lambda image: op(image, *settings)


def _per_axis(values: list[int] | int, rank: int = 2) -> list[int]:
    values = values if isinstance(values, list) else [values]
    return values * rank if len(values) == 1 else values
