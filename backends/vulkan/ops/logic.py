"""Comparisons, masks, and choosing by a mask."""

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
from ptekit.backends.vulkan.ops.reduction import MAX, never_empty, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape


@lowers(aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor)
@lowers(aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
def order(graph: Builder, left: Term, right: Term, *, op: OpOverload) -> Operand:
    return compare(graph, op.overloadpacket.__name__, left, right)


def compare(graph: Builder, relation: str, left: Term, right: Term) -> Operand:
    return binary(graph, f"aten.{relation}.Tensor", left, right)


@lowers(aten.eq.Tensor, aten.eq.Scalar)
def equal(graph: Builder, left: Term, right: Term) -> Operand:
    """Not by the runtime's `eq` of two tensors, which takes close floats for equal."""
    return both(graph, compare(graph, "le", left, right), compare(graph, "ge", left, right))


@lowers(aten.ne.Tensor, aten.ne.Scalar)
def unequal(graph: Builder, left: Term, right: Term) -> Operand:
    return negation(graph, equal(graph, left, right))


@lowers(aten.logical_and.default, aten.bitwise_and.Tensor, aten.__and__.Tensor)
def both(graph: Builder, left: Term, right: Term) -> Operand:
    return binary(graph, "aten.bitwise_and.Tensor", left, right, dtype=torch.bool)


@lowers(aten.logical_or.default, aten.bitwise_or.Tensor, aten.__or__.Tensor)
def either(graph: Builder, left: Term, right: Term) -> Operand:
    return binary(graph, "aten.bitwise_or.Tensor", left, right, dtype=torch.bool)


@lowers(aten.logical_not.default, aten.bitwise_not.default)
def negation(graph: Builder, x: Operand) -> Operand:
    return graph.call("aten.eq.Scalar", graph.cast(x, common_dtype(x)), 0)


@lowers(aten.logical_xor.default, aten.bitwise_xor.Tensor, aten.__xor__.Tensor)
def only_one(graph: Builder, left: Term, right: Term) -> Operand:
    return both(graph, either(graph, left, right), negation(graph, both(graph, left, right)))


@lowers(aten.isnan.default)
def is_nan(graph: Builder, x: Operand) -> Operand:
    return negation(graph, compare(graph, "le", x, x))


@lowers(aten.isinf.default)
def is_infinite(graph: Builder, x: Operand) -> Operand:
    return compare(graph, "ge", unary(graph, "aten.abs.default", x), math.inf)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_along(
    graph: Builder, x: Operand, given: list[int] | int | None = None, *_: bool, shape: Shape
) -> Operand:
    axes = range(x.rank) if given is None else given if isinstance(given, list) else [given]
    flags = graph.cast(graph.cast(x, torch.bool), torch.float32)
    return graph.cast(
        view(graph, reduce(graph, MAX, never_empty(graph, flags, axes), axes), shape), torch.bool
    )


@lowers(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(graph: Builder, condition: Operand, chosen: Term, other: Term, *, dtype: torch.dtype) -> Operand:
    if dtype != torch.float32:
        # The shader takes floats only. Whole numbers have no infinity to spoil a product.
        # A float beside them, as in masked_fill(mask, 0.0), must not make this arithmetic on floats.
        if common_dtype(chosen, other) == torch.float32:
            chosen, other = graph.cast(chosen, dtype), graph.cast(other, dtype)
        picked = add(graph, multiply(graph, subtract(graph, chosen, other), condition), other)
        return graph.cast(picked, dtype)
    operands = [
        graph.cast(condition, torch.bool),
        *(graph.cast(term, torch.float32) for term in (chosen, other)),
    ]
    rank = max(operand.rank for operand in operands)
    return graph.call("aten.where.self", *(with_rank(graph, operand, rank) for operand in operands))


def as_numbers(graph: Builder, mask: Operand) -> Operand:
    """Ones and zeros. Unlike a conversion, this works on a texture."""
    if isinstance(mask, Weight):
        return graph.cast(mask, torch.float32)
    return where(graph, mask, 1.0, 0.0, dtype=torch.float32)


def as_flags(graph: Builder, numbers: Operand) -> Operand:
    return graph.cast(numbers, torch.bool)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(graph: Builder, x: Operand, mask: Operand, value: Term, *, dtype: torch.dtype) -> Operand:
    return where(graph, mask, value, x, dtype=dtype)


@lowers(aten.round.default)
def round_to_even(graph: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    """Half of a tie is no tie, and rounds to half of the even neighbour."""
    if dtype != torch.float32:
        return x
    nearest, halved = (unary(graph, "aten.round.default", each) for each in (x, multiply(graph, x, 0.5)))
    is_tie = compare(graph, "ge", unary(graph, "aten.abs.default", subtract(graph, x, nearest)), 0.5)
    return where(graph, is_tie, multiply(graph, halved, 2), nearest, dtype=dtype)


@lowers(aten.trunc.default)
def truncate(graph: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    if dtype != torch.float32:
        return x
    return where(graph, compare(graph, "lt", x, 0), ceil(graph, x), floor(graph, x), dtype=dtype)
