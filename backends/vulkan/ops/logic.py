"""Comparisons, logical operators, `where`, and the rounding that is built on them."""

import math

import torch
from torch._ops import OpOverload

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.arithmetic import (
    Term,
    add,
    binary,
    ceil,
    common_dtype,
    floor,
    multiply,
    subtract,
    unary,
)
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import view, with_rank
from ptekit.backends.vulkan.ops.reduction import MAX, pad_if_emptiable, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape


@lowers(aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor)
@lowers(aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
def comparison(builder: Builder, left: Term, right: Term, *, op: OpOverload) -> Operand:
    return compare(builder, op.overloadpacket.__name__, left, right)


def compare(builder: Builder, relation: str, left: Term, right: Term) -> Operand:
    """Compares two terms. `relation` is one of "lt", "le", "gt" and "ge"."""
    return binary(builder, f"aten.{relation}.Tensor", left, right)


@lowers(aten.eq.Tensor, aten.eq.Scalar)
def equal(builder: Builder, left: Term, right: Term) -> Operand:
    """Lowers to two comparisons, since the runtime's `eq` of two tensors takes close floats for equal."""
    return logical_and(builder, compare(builder, "le", left, right), compare(builder, "ge", left, right))


@lowers(aten.ne.Tensor, aten.ne.Scalar)
def unequal(builder: Builder, left: Term, right: Term) -> Operand:
    return logical_not(builder, equal(builder, left, right))


@lowers(aten.logical_and.default, aten.bitwise_and.Tensor, aten.__and__.Tensor)
def logical_and(builder: Builder, left: Term, right: Term) -> Operand:
    return binary(builder, "aten.bitwise_and.Tensor", left, right, dtype=torch.bool)


@lowers(aten.logical_or.default, aten.bitwise_or.Tensor, aten.__or__.Tensor)
def logical_or(builder: Builder, left: Term, right: Term) -> Operand:
    return binary(builder, "aten.bitwise_or.Tensor", left, right, dtype=torch.bool)


@lowers(aten.logical_not.default, aten.bitwise_not.default)
def logical_not(builder: Builder, x: Operand) -> Operand:
    return builder.call("aten.eq.Scalar", builder.cast(x, common_dtype(x)), 0)


@lowers(aten.logical_xor.default, aten.bitwise_xor.Tensor, aten.__xor__.Tensor)
def logical_xor(builder: Builder, left: Term, right: Term) -> Operand:
    return logical_and(
        builder, logical_or(builder, left, right), logical_not(builder, logical_and(builder, left, right))
    )


@lowers(aten.isnan.default)
def is_nan(builder: Builder, x: Operand) -> Operand:
    return logical_not(builder, compare(builder, "le", x, x))


@lowers(aten.isinf.default)
def is_infinite(builder: Builder, x: Operand) -> Operand:
    return compare(builder, "ge", unary(builder, "aten.abs.default", x), math.inf)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_along(
    builder: Builder, x: Operand, dims: list[int] | int | None = None, *_: bool, shape: Shape
) -> Operand:
    if isinstance(dims, int):
        dims = [dims]
    axes = range(x.rank) if dims is None else dims
    flags = builder.cast(builder.cast(x, torch.bool), torch.float32)
    largest = reduce(builder, MAX, pad_if_emptiable(builder, flags, axes), axes)
    return builder.cast(view(builder, largest, shape), torch.bool)


@lowers(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(builder: Builder, condition: Operand, chosen: Term, other: Term, *, dtype: torch.dtype) -> Operand:
    if dtype != torch.float32:
        # The shader takes only floats, so integers are selected by arithmetic: they have no infinity to spoil
        # it. A float term, as in masked_fill(mask, 0.0), must not turn that into float arithmetic.
        if common_dtype(chosen, other) == torch.float32:
            chosen = builder.cast(chosen, dtype)
            other = builder.cast(other, dtype)
        picked = add(builder, multiply(builder, subtract(builder, chosen, other), condition), other)
        return builder.cast(picked, dtype)
    operands = [
        builder.cast(condition, torch.bool),
        *(builder.cast(term, torch.float32) for term in (chosen, other)),
    ]
    rank = max(operand.rank for operand in operands)
    return builder.call("aten.where.self", *(with_rank(builder, operand, rank) for operand in operands))


def mask_to_floats(builder: Builder, mask: Operand) -> Operand:
    """Returns a mask as ones and zeros. Unlike a cast, this works on a texture."""
    if isinstance(mask, Weight):
        return builder.cast(mask, torch.float32)
    return where(builder, mask, 1.0, 0.0, dtype=torch.float32)


def floats_to_mask(builder: Builder, numbers: Operand) -> Operand:
    return builder.cast(numbers, torch.bool)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(builder: Builder, x: Operand, mask: Operand, value: Term, *, dtype: torch.dtype) -> Operand:
    return where(builder, mask, value, x, dtype=dtype)


@lowers(aten.round.default)
def round_to_even(builder: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    """Rounds ties to even, which the shader need not do.

    Half of a tie is no tie, and it rounds to half of the even neighbour.
    """
    if dtype != torch.float32:
        return x
    nearest, halved = (unary(builder, "aten.round.default", term) for term in (x, multiply(builder, x, 0.5)))
    is_tie = compare(builder, "ge", unary(builder, "aten.abs.default", subtract(builder, x, nearest)), 0.5)
    return where(builder, is_tie, multiply(builder, halved, 2), nearest, dtype=dtype)


@lowers(aten.trunc.default)
def truncate(builder: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    if dtype != torch.float32:
        return x
    return where(builder, compare(builder, "lt", x, 0), ceil(builder, x), floor(builder, x), dtype=dtype)
