"""Kernels that combine the elements along an axis."""

import itertools
import math
from collections.abc import Sequence

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import TEXTURES, texture_extents
from ptekit.backends.vulkan.kernels.kernel import (
    NUMBERS,
    Padding,
    Precision,
    axis_label,
    buffer_for_sums,
    kernel,
    require_axis,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.parameter import BOOL, INT, INTS, NULL, NUMBER, TENSOR, WEIGHT
from ptekit.backends.vulkan.target import Needs
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape
from ptekit.exir_ext.verdict import require

LAYER_NORM = "aten.native_layer_norm.default"
RMS_NORM = "et_vk.rms_norm.default"


def can_reduce(x: Operand, axis: int) -> bool:
    """Says whether a texture shader can reduce this axis.

    A texture's depth holds channels and batch together, and the shader cannot tell them apart.
    """
    from_end = x.rank - axis
    return x.rank <= 4 and (from_end <= 2 or (from_end == 3 and x.size(-4) == 1))


def _group_per_row(x: Operand, written: Layout, **_: object) -> list[Needs]:
    """Returns what the dispatch needs. The buffer shader gives each row a work group."""
    return [Needs(work_groups=math.prod(x.bounds[:-1]))] if written is Layout.BUFFER else []


def _reduced_axes(x: Operand, axes: list[int], **_: object) -> list[str]:
    shares_depth = x.size(-4) != 1 and any(axis % x.rank < x.rank - 2 for axis in axes)
    return [*(axis_label(x, axis) for axis in axes), *variant_labels(of_a_batch=shares_depth)]


_REDUCE_PARAMETERS = {"x": TENSOR, "axes": INTS, "keepdim": BOOL}
_REDUCE_FIELDS = {
    # Never a buffer: its shader clamps every result to ±65504, in float32 too.
    "layouts": lambda axes, **_: (Layout.CHANNELS,) if len(axes) == 2 else TEXTURES,
    "padding": Padding.AS_FINITE_AS_INPUTS,
    "work": lambda x, axes, **_: math.prod(x.bounds[axis] for axis in axes),
    "variant": _reduced_axes,
}


@kernel(
    aten.sum.dim_IntList, {**_REDUCE_PARAMETERS, "dtype": NULL}, **_REDUCE_FIELDS, precision=Precision.FLOAT32
)
@kernel(aten.mean.dim, {**_REDUCE_PARAMETERS, "dtype": NULL}, **_REDUCE_FIELDS)
@kernel([aten.amax.default, aten.amin.default], _REDUCE_PARAMETERS, **_REDUCE_FIELDS)
def reduce(x: Operand, axes: list[int], keepdim: bool, **_: None) -> Shape:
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


def _layer_norm_layouts(x: Operand, **_: object) -> Sequence[Layout]:
    textures = (layout for layout in TEXTURES if not _may_group_by_three(x, layout))
    return (*textures, *buffer_for_sums(x))


def _layer_norm_variant(x: Tensor, **_: object) -> list[str]:
    least, middle, _largest = sorted(texture_extents(x, x.layout or Layout.WIDTH))
    return variant_labels(groups_3_wide=x.layout in TEXTURES and least > 1 and middle == 3)


def _may_group_by_three(x: Operand, layout: Layout) -> bool:
    """Says whether layer norm may get work groups that are 3 wide, at any dynamic size.

    The runtime picks them if the middle extent is 3. The texture shader's tree reduction is then wrong.
    """
    axes_by_extent = ((-1,), (-2,), (-3, -4))
    choices = []
    for extent, axes in zip(texture_extents(x, layout), axes_by_extent, strict=True):
        is_fixed = all(isinstance(x.size(axis), int) for axis in axes)
        # All extents from 4 up behave alike.
        choices.append([extent] if is_fixed else list(range(1, min(extent, 4) + 1)))
    return any(min(extents) > 1 and sorted(extents)[1] == 3 for extents in itertools.product(*choices))


@kernel(
    aten.native_layer_norm.default,
    {"x": TENSOR, "sizes": INTS, "weight": WEIGHT, "bias": WEIGHT, "eps": NUMBER},
    layouts=_layer_norm_layouts,
    precision=Precision.RESCALES,
    needs=_group_per_row,
    variant=_layer_norm_variant,
)
def layer_norm(x: Operand, sizes: list[int], weight: Weight, bias: Weight, **_: float) -> list[Shape]:
    require(
        tuple(sizes) == weight.shape == bias.shape == x.shape[-1:] != (),
        "layer norm covers the last axis only",
    )
    statistics = (*x.shape[:-1], 1)
    return [x.shape, statistics, statistics]


@kernel(
    RMS_NORM,
    {"x": TENSOR, "weight": WEIGHT, "eps": NUMBER},
    reference=lambda x, weight, eps: aten.rms_norm(x, weight.shape, weight, eps),
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.AS_FINITE_AS_INPUTS,
    precision=Precision.RESCALES,
    needs=lambda x, **_: _group_per_row(x, Layout.BUFFER),
)
def rms_norm(x: Operand, weight: Weight, **_: float) -> Shape:
    require(weight.shape == x.shape[-1:] != (), "RMS norm covers the last axis only")
    return x.shape


@kernel(
    [aten.argmax.default, aten.argmin.default],
    {"x": TENSOR, "axis": INT, "keepdim": BOOL},
    layouts=lambda x, **_: buffer_for_sums(x),
    needs=_group_per_row,
    dtypes=NUMBERS,
    first_result_dtypes=[torch.int32],
    precision=Precision.FLOAT32,
    work=lambda x, **_: x.bounds[-1],
)
def arg_reduce(x: Operand, axis: int, keepdim: bool) -> Shape:
    require(axis == x.rank - 1 >= 0 and keepdim, "the shader searches the last axis only")
    return (*x.shape[:-1], 1)
