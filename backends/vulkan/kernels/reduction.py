"""Kernels that combine the elements along an axis."""

import itertools
import math
from collections.abc import Sequence

import torch

from ptekit.backends.vulkan.graph import MAX_WORK_GROUPS, Constant, Layout, Operand, texture_extents
from ptekit.backends.vulkan.kernels.kernel import (
    NUMBERS,
    TEXTURES,
    Kind,
    Padding,
    buffer_for_sums,
    kernel,
    require_axis,
)
from ptekit.exir_ext.graph.sizes import Shape
from ptekit.exir_ext.verdict import require


def can_reduce(x: Operand, axis: int) -> bool:
    """A texture's depth holds channels and batch together, so its shader cannot tell them apart."""
    from_end = x.rank - axis
    return x.rank <= 4 and (from_end <= 2 or (from_end == 3 and x.size(-4) == 1))


def _buffer_by_rows(x: Operand) -> tuple[Layout, ...]:
    """A buffer's shader gives each row a work group."""
    return buffer_for_sums(x) if math.prod(x.bounds[:-1]) <= MAX_WORK_GROUPS else ()


def _reduce_layouts(_x: Operand, axes: list[int], *_: object) -> Sequence[Layout]:
    """Never a buffer: its shader clamps every result to ±65504, in float32 too."""
    return (Layout.CHANNELS,) if len(axes) == 2 else TEXTURES


_REDUCE = (Kind.TENSOR, Kind.INTS, Kind.BOOL)
_TAME = Padding.AS_FINITE_AS_INPUTS


@kernel(
    ["aten.sum.dim_IntList", "aten.mean.dim"], *_REDUCE, Kind.NULL, layouts=_reduce_layouts, padding=_TAME
)
@kernel(["aten.amax.default", "aten.amin.default"], *_REDUCE, layouts=_reduce_layouts, padding=_TAME)
def reduce(x: Operand, axes: list[int], keepdim: bool, *_: None) -> Shape:
    axes = sorted(axis + x.rank if axis < 0 else axis for axis in axes)
    for axis in axes:
        require_axis(x, axis)
    require(keepdim, "a texture keeps its reduced axes")
    is_plane = axes == [x.rank - 2, x.rank - 1]
    require(
        is_plane or (len(axes) == 1 and can_reduce(x, axes[0])),
        f"no shader reduces axes {axes} of {x.bounds}",
    )
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _layer_norm_layouts(x: Operand, *_: object) -> Sequence[Layout]:
    return (*(layout for layout in TEXTURES if not _may_group_by_three(x, layout)), *_buffer_by_rows(x))


def _may_group_by_three(x: Operand, layout: Layout) -> bool:
    """The texture shader sums by halving, but work groups are 3 wide if the middle extent is 3."""
    axes = ((-1,), (-2,), (-3, -4))
    choices = [
        [extent] if all(isinstance(x.size(axis), int) for axis in covered) else range(1, min(extent, 4) + 1)
        for extent, covered in zip(texture_extents(x, layout), axes, strict=True)
    ]
    return any(min(extents) > 1 and sorted(extents)[1] == 3 for extents in itertools.product(*choices))


@kernel(
    "aten.native_layer_norm.default",
    *(Kind.TENSOR, Kind.INTS, Kind.WEIGHT, Kind.WEIGHT, Kind.NUMBER),
    layouts=_layer_norm_layouts,
)
def layer_norm(x: Operand, sizes: list[int], weight: Constant, bias: Constant, _: float) -> list[Shape]:
    require(
        tuple(sizes) == weight.shape == bias.shape == x.shape[-1:] != (),
        "layer norm covers the last axis only",
    )
    statistics = (*x.shape[:-1], 1)
    return [x.shape, statistics, statistics]


RMS_NORM = "et_vk.rms_norm.default"


@kernel(
    RMS_NORM,
    Kind.TENSOR,
    Kind.WEIGHT,
    Kind.NUMBER,
    layouts=[Layout.WIDTH],
    padding=Padding.AS_FINITE_AS_INPUTS,
)
def rms_norm(x: Operand, weight: Constant, _: float) -> Shape:
    require(weight.shape == x.shape[-1:] != (), "RMS norm covers the last axis only")
    require(math.prod(x.bounds[:-1]) <= MAX_WORK_GROUPS, "it has more rows than there are work groups")
    return x.shape


@kernel(
    ["aten.argmax.default", "aten.argmin.default"],
    *(Kind.TENSOR, Kind.INT, Kind.BOOL),
    layouts=lambda x, *_: _buffer_by_rows(x),
    dtypes=NUMBERS,
    gives=[torch.int32],
)
def position_of_extreme(x: Operand, axis: int, keepdim: bool) -> Shape:
    require(axis == x.rank - 1 >= 0 and keepdim, "the shader searches the last axis only")
    return (*x.shape[:-1], 1)
