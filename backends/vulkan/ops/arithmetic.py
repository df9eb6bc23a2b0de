"""Arithmetic between tensors, constants and numbers."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.builder import Builder, overridable
from ptekit.backends.vulkan.ops.creation import size_as_number
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Dynamic, product

Term = Operand | float


def common_dtype(*terms: Term) -> torch.dtype:
    """Returns the dtype in which arithmetic on these terms is done."""
    for term in terms:
        is_float = term.dtype.is_floating_point if isinstance(term, Operand) else isinstance(term, float)
        if is_float:
            return torch.float32
    return torch.int32


@overridable
def unary(builder: Builder, kernel: str, x: Term, *settings: object) -> Operand:
    """Calls a unary kernel. Those take at most four axes, so any more are folded together."""
    x = builder.cast(x, torch.float32)
    folded = x if x.rank <= 4 else view(builder, x, (product(x.shape[:-3]), *x.shape[-3:]))
    return view(builder, builder.call(kernel, folded, *settings), x.shape)


def binary(
    builder: Builder,
    kernel: str,
    left: Term,
    right: Term,
    *settings: object,
    dtype: torch.dtype | None = None,
) -> Operand:
    """Calls a binary kernel, after casting both terms to `dtype` or else to their common dtype."""
    dtype = dtype or common_dtype(left, right)
    left, right = (builder.cast(as_term(builder, term), dtype) for term in (left, right))
    if left.rank or right.rank:
        return builder.call(kernel, left, right, *settings)
    # The runtime cannot broadcast two tensors of rank 0.
    return view(builder, builder.call(kernel, view(builder, left, (1,)), right, *settings), ())


def as_term(builder: Builder, term: Any) -> Term:
    """Turns a dynamic size into a tensor, and returns any other term unchanged."""
    return size_as_number(builder, term) if isinstance(term, Dynamic) else term


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(builder: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return binary(builder, "aten.add.Tensor", left, right, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(builder: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return binary(builder, "aten.sub.Tensor", left, right, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(builder: Builder, right: Term, left: Term, alpha: float) -> Operand:
    return subtract(builder, left, right, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def multiply(builder: Builder, left: Term, right: Term) -> Operand:
    return binary(builder, "aten.mul.Tensor", left, right)


@lowers(aten.div.Tensor, aten.div.Scalar)
@overridable
def divide(builder: Builder, left: Term, right: Term) -> Operand:
    return binary(builder, "aten.div.Tensor", left, right, dtype=torch.float32)


@lowers(aten.reciprocal.default)
def reciprocal(builder: Builder, x: Term) -> Operand:
    return divide(builder, 1, x)


@lowers(aten.minimum.default)
@overridable
def minimum(builder: Builder, left: Term, right: Term) -> Operand:
    return binary(builder, "aten.minimum.default", left, right)


@lowers(aten.maximum.default)
def maximum(builder: Builder, left: Term, right: Term) -> Operand:
    if (dtype := common_dtype(left, right)) == torch.int32:
        # This is right even if the sum wraps around. Negating the lowest integer would not be.
        return subtract(builder, add(builder, left, right), minimum(builder, left, right))
    negated = (negate(builder, term, dtype=dtype) for term in (left, right))
    return negate(builder, minimum(builder, *negated), dtype=dtype)


@lowers(aten.neg.default)
def negate(builder: Builder, x: Term, *, dtype: torch.dtype) -> Operand:
    return multiply(builder, x, -1) if dtype == torch.int32 else unary(builder, "aten.neg.default", x)


@lowers(aten.abs.default)
def absolute(builder: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    if dtype == torch.int32:
        return maximum(builder, x, negate(builder, x, dtype=dtype))
    return unary(builder, "aten.abs.default", x)


@lowers(aten.log.default)
@overridable
def log(builder: Builder, x: Operand, base: float = math.e) -> Operand:
    return multiply(builder, unary(builder, "aten.log10.default", x), math.log(10, base))


@lowers(aten.log2.default)
def log2(builder: Builder, x: Operand) -> Operand:
    return log(builder, x, 2)


@lowers(aten.floor.default)
def floor(builder: Builder, x: Term) -> Operand:
    return binary(builder, "aten.div.Tensor_mode", x, 1.0, "floor")


@lowers(aten.ceil.default)
def ceil(builder: Builder, x: Term) -> Operand:
    return unary(builder, "aten.neg.default", binary(builder, "aten.div.Tensor_mode", x, -1.0, "floor"))
