"""Kernels that copy elements without changing them."""

import math
from dataclasses import replace
from functools import partial
from itertools import product as cartesian_product

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Shaped, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import TEXTURES, ceil_div, stored_elements
from ptekit.backends.vulkan.kernels.kernel import (
    ANY_DTYPE,
    NUMBERS,
    LayoutChoice,
    Padding,
    require_axis,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.kernel import kernel as any_kernel
from ptekit.backends.vulkan.kernels.parameter import (
    BOOL,
    INDICES,
    INT,
    INTS,
    NULL,
    NUMBER,
    SIZE,
    SIZES,
    TENSOR,
    WEIGHT,
    list_of,
    optional,
)
from ptekit.backends.vulkan.target import Needs, groups_for, needs_to_store
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import require

PREPACK = "et_vk.prepack.default"
COPY = "aten.clone.default"
VIEW = "aten.view_copy.default"
PERMUTE = "aten.permute_copy.default"
SLICE = "aten.slice_copy.Tensor"
SPLIT = "aten.split_with_sizes_copy.default"
CAT = "aten.cat.default"
EXPAND = "aten.expand_copy.default"
PAD = "aten.constant_pad_nd.default"
GATHER = "aten.gather.default"
EMBEDDING = "aten.embedding.default"

kernel = partial(any_kernel, is_copy=True)
# The runtime concatenates this many tensors in one dispatch.
_PARTS_PER_DISPATCH = 3
_ANY_TO_ANY = [LayoutChoice(*pair) for pair in cartesian_product(Layout, Layout)]
_WITHIN_STORAGE = [*(LayoutChoice(*pair) for pair in cartesian_product(TEXTURES, TEXTURES)), Layout.BUFFER]


@kernel(
    PREPACK, {"weight": WEIGHT}, reference=lambda weight: weight, padding=Padding.FINITE, dtypes=ANY_DTYPE
)
def prepack(weight: Weight) -> Shape:
    """Describes the upload of a weight, which runs once, when the graph loads."""
    require(weight.rank <= 4, "prepacking aborts above rank 4")
    return weight.shape


def _copy_dtypes(x: Operand, **_: None) -> list[torch.dtype]:
    """Returns the dtypes of a copy. It also casts between an fp16 texture and a float32 buffer."""
    layout = x.layout if isinstance(x, Tensor) else None
    if x.dtype == torch.float16 and layout in TEXTURES:
        return [x.dtype, torch.float32]
    if x.dtype == torch.float32 and layout is Layout.BUFFER:
        return [x.dtype, torch.float16]
    return [x.dtype]


@kernel(
    aten.clone.default,
    {"x": TENSOR, "memory_format": NULL},
    layouts=_ANY_TO_ANY,
    is_pointwise=True,
    padding=Padding.FINITE,
    dtypes=ANY_DTYPE,
    first_result_dtypes=_copy_dtypes,
)
def copy(x: Operand, **_: None) -> Shape:
    """Describes a copy into another layout, or into state."""
    return x.shape


@kernel(
    VIEW,
    {"x": TENSOR, "sizes": optional(SIZES)},
    reference=lambda x, sizes: x if sizes is None else x.reshape(sizes),
    layouts=_WITHIN_STORAGE,
    padding=Padding.FINITE,
    dtypes=ANY_DTYPE,
)
def view(x: Operand, sizes: list[Size] | None) -> Shape:
    if sizes is None:
        return x.shape
    require(sizes.count(-1) <= 1, "a view has more than one size that the runtime cannot infer")
    known_elements = product(tuple(size for size in sizes if size != -1))
    shape = tuple(product(x.shape) // known_elements if size == -1 else size for size in sizes)
    require(bound(product(shape)) == math.prod(x.bounds), f"a view cannot turn {x.bounds} into {sizes}")
    return shape


@kernel(aten.permute_copy.default, {"x": TENSOR, "axes": INTS}, dtypes=ANY_DTYPE)
def permute(x: Operand, axes: list[int]) -> Shape:
    require(sorted(axes) == list(range(x.rank)), f"{axes} is not a permutation of {x.rank} axes")
    return tuple(x.shape[axis] for axis in axes)


def _slice_within(x: torch.Tensor, axis: int, start: int, end: int | None, step: int) -> torch.Tensor:
    """Slices as the runtime does, and raises IndexError where the runtime would not clip a bound."""
    # Another exporter may write an open end as a huge number.
    if any(x.shape[axis] < abs(index) < 2**31 - 1 for index in (start, end or 0)):
        raise IndexError(f"the runtime does not clip {start}:{end} to an axis of {x.shape[axis]}")
    return aten.slice_copy(x, axis, start, end, step)


@kernel(
    aten.slice_copy.Tensor,
    {"x": TENSOR, "axis": INT, "start": SIZE, "end": optional(SIZE), "step": INT},
    reference=_slice_within,
    selects=True,
    padding=Padding.FINITE,
    dtypes=ANY_DTYPE,
    variant=lambda step, **_: variant_labels(stepped=step != 1),
)
def slice_axis(x: Operand, axis: int, start: Size, end: Size | None, step: int) -> Shape:
    require_axis(x, axis)
    length = x.shape[axis]
    if end is None:
        end = length
    first = start + length if bound(start) < 0 else start
    last = end + length if bound(end) < 0 else end
    # The runtime wraps an index that is out of range, where PyTorch clips it.
    require(step > 0 and 0 <= bound(first) < bound(last) <= bound(length), "a slice must lie within its axis")
    return (*x.shape[:axis], (last - first + step - 1) // step, *x.shape[axis + 1 :])


@kernel(
    aten.split_with_sizes_copy.default,
    {"x": TENSOR, "sizes": INTS, "axis": INT},
    layouts=[Layout.WIDTH],
    reference=lambda x, sizes, axis: x.split(sizes, axis),
    dispatches=lambda sizes, **_: len(sizes),
)
def split(x: Operand, sizes: list[int], axis: int) -> list[Shape]:
    require_axis(x, axis)
    require(x.is_static, "the runtime never resizes the parts")
    require(
        len(sizes) > 1 and min(sizes) > 0 and sum(sizes) == x.shape[axis], "the parts must cover the axis"
    )
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def needs_to_concatenate(whole: Shaped, layout: Layout) -> Needs:
    """Returns what one dispatch of `cat` needs to write `whole`.

    Even a texture is written by a one-dimensional dispatch, with a spare texel for each line of texels.
    """
    if layout is Layout.BUFFER:
        return needs_to_store(whole, layout, is_written=True)
    lines = math.prod(whole.bounds) // bound(whole.size(layout.packed_axis))
    return Needs(work_groups=groups_for(stored_elements(whole, layout) // 4 + lines))


def _cat_needs(parts: list[Operand], axis: int, result: Tensor, written: Layout, **_: object) -> list[Needs]:
    lengths = [part.bounds[axis] for part in parts]
    starts = range(0, len(parts), _PARTS_PER_DISPATCH)
    longest = max(sum(lengths[start : start + _PARTS_PER_DISPATCH]) for start in starts)
    shape = (*result.shape[:axis], longest, *result.shape[axis + 1 :])
    return [needs_to_concatenate(replace(result, shape=shape), written)]


@kernel(
    aten.cat.default,
    {"parts": list_of(TENSOR), "axis": INT},
    dtypes=NUMBERS,
    needs=_cat_needs,
    dispatches=lambda parts, **_: 2 * ceil_div(len(parts), _PARTS_PER_DISPATCH),
)
def cat(parts: list[Operand], axis: int) -> Shape:
    require(parts, "there is nothing to concatenate")
    require_axis(parts[0], axis)
    require(parts[0].rank <= 4, "cat gives wrong numbers above rank 4")
    other_sizes = {part.bounds[:axis] + part.bounds[axis + 1 :] for part in parts}
    require(len(other_sizes) == 1, "the tensors to concatenate differ in shape")
    return (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])


@kernel(aten.expand_copy.default, {"x": TENSOR, "sizes": SIZES, "implicit": BOOL}, dtypes=ANY_DTYPE)
def expand(x: Operand, sizes: list[Size], **_: bool) -> Shape:
    require(len(sizes) == x.rank > 0, "an expansion must keep its rank")
    return tuple(old if new == -1 else new for old, new in zip(x.shape, sizes, strict=True))


@kernel(
    aten.constant_pad_nd.default,
    {"x": TENSOR, "amounts": INTS, "value": NUMBER},
    layouts=TEXTURES,
    padding=Padding.FINITE,
)
def pad(x: Operand, amounts: list[int], **_: float) -> Shape:
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "padding takes two amounts per axis")
    shape = list(x.shape)
    for axis in range(len(amounts) // 2):
        shape[-1 - axis] += amounts[2 * axis] + amounts[2 * axis + 1]
    return tuple(shape)


@any_kernel(
    aten.gather.default,
    {"x": TENSOR, "axis": INT, "indices": INDICES, "sparse_grad": BOOL},
    layouts=[Layout.BUFFER],
    selects=True,
    dtypes=ANY_DTYPE,
)
def gather(x: Operand, axis: int, indices: Operand, **_: bool) -> Shape:
    require_axis(x, axis)
    require(indices.rank == x.rank, "the indices must have the input's rank")
    return indices.shape


@any_kernel(
    aten.embedding.default,
    {"table": WEIGHT, "indices": INDICES, "padding_index": INT, "scales_gradient": BOOL, "sparse": BOOL},
    layouts=[Layout.WIDTH, Layout.BUFFER],
    selects=True,
    needs=lambda table, **_: [needs_to_store(table, Layout.BUFFER, is_written=True)],
)
def embedding(table: Weight, indices: Operand, **_: object) -> Shape:
    require(table.rank == 2, "the table must be a matrix")
    return (*indices.shape, table.shape[1])
