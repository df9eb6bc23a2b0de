"""Operators that assign to part of a tensor. No kernel scatters, so each position gathers its new value."""

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.arithmetic import add, maximum, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor, iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import INDEX_CONDITIONS, flatten_indexing, index_select
from ptekit.backends.vulkan.ops.logic import where
from ptekit.backends.vulkan.ops.movement import broadcast, cat, take, view
from ptekit.backends.vulkan.ops.reduction import MAX, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.scatter import FEW_INDICES, index_add
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.verdict import Condition

_ONE_VALUE = Condition("with a mask, it must write one value")
_FIXED_START = Condition("its step must be fixed, and 1 unless it starts at a fixed distance from the front")
_HAS_AXIS = Condition("its input has no axis")


@lowers(aten.copy.default)
def copy(
    builder: Builder, _: Operand, source: Operand, *__: object, dtype: torch.dtype, shape: Shape
) -> Operand:
    # The source may have more axes than the destination, if they are leading ones of size 1.
    trailing = source.shape[-len(shape) :] if shape else ()
    return broadcast(builder, view(builder, builder.cast(source, dtype), trailing), shape)


@lowers(aten.index_copy.default, given=[_HAS_AXIS, FEW_INDICES])
def index_copy(builder: Builder, x: Operand, axis: int, indices: Operand, values: Operand) -> Operand:
    _HAS_AXIS.require(x.rank > 0)
    axis %= x.rank
    length = x.shape[axis]
    count = product(indices.shape)
    values = view(builder, values, _resized(x, axis, count))
    joined_shape = _resized(x, axis, length + count)
    joined = cat(builder, [x, values], axis, dtype=builder.gpu_dtype(x.dtype), shape=joined_shape)
    return index_select(builder, joined, axis, _sources(builder, view(builder, indices, (count,)), length))


def _resized(x: Operand, axis: int, size: Size) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _sources(builder: Builder, indices: Operand, length: Size) -> Operand:
    """Returns what each position gathers: `length + k` if the k-th index points to it, or else itself."""
    (count,) = indices.shape
    if isinstance(indices, Weight) and isinstance(length, int):

        def known(targets: torch.Tensor) -> torch.Tensor:
            numbers = torch.arange(length + len(targets), dtype=torch.int32, device=targets.device)
            return numbers[:length].index_put((targets,), numbers[length:])

        return Weight.derive(known, indices)
    FEW_INDICES.require(bound(count) * bound(length) <= builder.target.buffer_elements)
    builder.keep_in_float32("it computes indices in floats")
    positions, index_numbers, offset = builder.shared(
        (_sources, count, length),
        lambda: (
            iota(builder, length, dtype=torch.float32),
            iota(builder, count),
            as_tensor(builder, length),
        ),
    )
    gaps = unary(
        builder, "aten.abs.default", subtract(builder, view(builder, indices, (count, 1)), positions)
    )
    is_target = subtract(builder, 1.0, unary(builder, "aten.clamp.default", gaps, 0, 1))
    candidates = multiply(builder, is_target, view(builder, add(builder, index_numbers, offset), (count, 1)))
    best = view(builder, reduce(builder, MAX, candidates, [0]), (length,))
    return builder.cast(maximum(builder, best, positions), torch.int32)


@lowers(aten.index_put.default, given=[_ONE_VALUE, FEW_INDICES, *INDEX_CONDITIONS])
def index_put(
    builder: Builder, x: Operand, subscripts: list[Operand | None], values: Operand, accumulates: bool
) -> Operand:
    dtype = builder.gpu_dtype(x.dtype)
    mask = subscripts[-1]
    if mask and mask.dtype == torch.bool and not any(subscripts[:-1]):
        _ONE_VALUE.require(product(values.shape) == 1)
        chosen = view(builder, mask, (*mask.shape, *[1] * (x.rank - mask.rank - len(subscripts) + 1)))
        value = view(builder, builder.cast(values, dtype), ())
        return where(builder, chosen, add(builder, x, value) if accumulates else value, x, dtype=dtype)
    rows, axis, flat, shape = flatten_indexing(builder, x, subscripts)
    values = copy(builder, x, values, dtype=dtype, shape=shape)
    if accumulates:
        return view(builder, index_add(builder, rows, axis, flat, values, dtype=dtype), x.shape)
    return view(builder, index_copy(builder, rows, axis, flat, values), x.shape)


@lowers(aten.slice_scatter.default, given=[_FIXED_START, FEW_INDICES])
def slice_scatter(
    builder: Builder, x: Operand, values: Operand, axis: int, start: Size | None, _: Size | None, step: Size
) -> Operand:
    axis %= x.rank
    start = start or 0
    dtype = builder.gpu_dtype(x.dtype)
    length = x.shape[axis]
    count = values.shape[axis]
    if count == length:
        return builder.cast(values, dtype)
    has_fixed_start = isinstance(start, int) and (start >= 0 or isinstance(length, int))
    _FIXED_START.require(isinstance(step, int) and (has_fixed_start or step == 1))
    if not has_fixed_start:
        return _write_at_dynamic_start(builder, x, values, axis, start)
    first = slice(bound(start), None).indices(bound(length))[0]
    if not (isinstance(length, int) and isinstance(count, int) and step == 1):
        return index_copy(builder, x, axis, iota(builder, count, first, bound(step)), values)
    before = [take(builder, x, axis, 0, first)] if first else []
    after = [take(builder, x, axis, first + count, length)] if first + count < length else []
    return cat(builder, [*before, values, *after], axis, dtype=dtype, shape=x.shape)


def _write_at_dynamic_start(builder: Builder, x: Operand, values: Operand, axis: int, start: Size) -> Operand:
    """Gathers from `x` and the values, concatenated. Slices of `x` around the values could be empty."""
    length = x.shape[axis]
    count = values.shape[axis]
    given = Formula.of(builder, start, torch.int32)
    first = Formula(builder, maximum(builder, ((given < 0).to(torch.int32) * length + given).value, 0))
    positions = Formula(builder, iota(builder, length))
    offsets = positions - first
    sources = ((offsets >= 0) & (offsets < count)).choose(offsets + length, positions)
    joined_shape = _resized(x, axis, length + count)
    joined = cat(builder, [x, values], axis, dtype=builder.gpu_dtype(x.dtype), shape=joined_shape)
    return index_select(builder, joined, axis, sources.value)


@lowers(aten.select_scatter.default, given=[_FIXED_START, FEW_INDICES])
def select_scatter(builder: Builder, x: Operand, values: Operand, axis: int, index: Size) -> Operand:
    return slice_scatter(
        builder, x, view(builder, values, _resized(x, axis % x.rank, 1)), axis, index, None, 1
    )
