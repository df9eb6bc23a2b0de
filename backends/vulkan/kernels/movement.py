"""Kernels that copy elements without changing them."""

import math
from itertools import product as pairs_of

from ptekit.backends.vulkan.graph import Constant, Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import (
    ANY_DTYPE,
    NUMBERS,
    TEXTURES,
    Kind,
    Option,
    Padding,
    kernel,
    require_axis,
)
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import require

PREPACK = "et_vk.prepack.default"
TRANSITION = "aten.clone.default"
VIEW = "aten.view_copy.default"
PERMUTE = "aten.permute_copy.default"
SLICE = "aten.slice_copy.Tensor"

_BETWEEN_LAYOUTS: list[Option] = [
    (read, written) for read, written in pairs_of(Layout, Layout) if read is not written
]
_WITHIN_STORAGE: list[Option] = [(read, written) for read, written in pairs_of(TEXTURES, TEXTURES)] + [
    (Layout.BUFFER, Layout.BUFFER)
]


@kernel(PREPACK, Kind.WEIGHT, padding=Padding.FINITE, dtypes=ANY_DTYPE)
def prepack(weight: Constant) -> Shape:
    require(weight.rank <= 4, "prepacking aborts above rank 4")
    return weight.shape


@kernel(
    TRANSITION, Kind.TENSOR, Kind.NULL, layouts=_BETWEEN_LAYOUTS, padding=Padding.FINITE, dtypes=ANY_DTYPE
)
def transition(x: Operand, _: None) -> Shape:
    return x.shape


@kernel(
    VIEW, Kind.TENSOR, Kind.OPTIONAL_SIZES, layouts=_WITHIN_STORAGE, padding=Padding.FINITE, dtypes=ANY_DTYPE
)
def view(x: Operand, sizes: list[Size] | None) -> Shape:
    if sizes is None:
        return x.shape
    require(sizes.count(-1) <= 1, "a view has more than one size that the runtime cannot work out")
    rest = product(tuple(size for size in sizes if size != -1))
    shape = tuple(product(x.shape) // rest if size == -1 else size for size in sizes)
    require(bound(product(shape)) == math.prod(x.bounds), f"a view cannot turn {x.bounds} into {sizes}")
    return shape


@kernel(PERMUTE, Kind.TENSOR, Kind.INTS, dtypes=ANY_DTYPE)
def permute(x: Operand, axes: list[int]) -> Shape:
    require(sorted(axes) == list(range(x.rank)), f"{axes} is not a permutation of {x.rank} axes")
    return tuple(x.shape[axis] for axis in axes)


@kernel(
    SLICE,
    Kind.TENSOR,
    Kind.INT,
    Kind.SIZE,
    Kind.OPTIONAL_SIZE,
    Kind.INT,
    padding=Padding.FINITE,
    dtypes=ANY_DTYPE,
)
def slice_axis(x: Operand, axis: int, start: Size, end: Size | None, step: int) -> Shape:
    require_axis(x, axis)
    length = x.shape[axis]
    first, last = (
        index + length if bound(index) < 0 else index for index in (start, length if end is None else end)
    )
    # The runtime wraps an index that is out of range, where PyTorch clips it.
    require(step > 0 and 0 <= bound(first) < bound(last) <= bound(length), "a slice must lie within its axis")
    return (*x.shape[:axis], (last - first + step - 1) // step, *x.shape[axis + 1 :])


@kernel("aten.cat.default", Kind.TENSORS, Kind.INT, dtypes=NUMBERS)
def cat(parts: list[Operand], axis: int) -> Shape:
    require(parts, "there is nothing to join")
    require_axis(parts[0], axis)
    require(parts[0].rank <= 4, "cat gives wrong numbers above rank 4")
    others = {part.bounds[:axis] + part.bounds[axis + 1 :] for part in parts}
    require(len(others) == 1, "the tensors to join differ in shape")
    return (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])


@kernel("aten.expand_copy.default", Kind.TENSOR, Kind.SIZES, Kind.BOOL, dtypes=ANY_DTYPE)
def expand(x: Operand, sizes: list[Size], _: bool) -> Shape:
    require(len(sizes) == x.rank > 0, "an expansion must keep its rank")
    return tuple(old if new == -1 else new for old, new in zip(x.shape, sizes, strict=True))


@kernel(
    "aten.constant_pad_nd.default",
    Kind.TENSOR,
    Kind.INTS,
    Kind.NUMBER,
    layouts=TEXTURES,
    padding=Padding.FINITE,
)
def pad(x: Operand, amounts: list[int], _: float) -> Shape:
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "padding takes two amounts per axis")
    shape = list(x.shape)
    for axis in range(len(amounts) // 2):
        shape[-1 - axis] += amounts[2 * axis] + amounts[2 * axis + 1]
    return tuple(shape)


@kernel(
    "aten.gather.default",
    Kind.TENSOR,
    Kind.INT,
    Kind.INDICES,
    Kind.BOOL,
    layouts=[Layout.BUFFER],
    dtypes=ANY_DTYPE,
)
def gather(x: Operand, axis: int, indices: Operand, _: bool) -> Shape:
    require_axis(x, axis)
    require(indices.rank == x.rank, "the indices must have the input's rank")
    return indices.shape


@kernel(
    "aten.embedding.default",
    *(Kind.WEIGHT, Kind.INDICES, Kind.INT, Kind.BOOL, Kind.BOOL),
    layouts=[Layout.WIDTH, Layout.BUFFER],
)
def embedding(table: Constant, indices: Operand, *_: object) -> Shape:
    require(table.rank == 2, "the table must be a matrix")
    return (*indices.shape, table.shape[1])
