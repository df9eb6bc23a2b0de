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
    """What arithmetic on these is done in."""
    is_float = (
        term.dtype.is_floating_point if isinstance(term, Operand) else isinstance(term, float)
        for term in terms
    )
    return torch.float32 if any(is_float) else torch.int32


@overridable
def unary(graph: Builder, kernel: str, x: Term, *settings: object) -> Operand:
    """Calls a kernel of one tensor, which takes four axes at most."""
    x = graph.cast(x, torch.float32)
    folded = x if x.rank <= 4 else view(graph, x, (product(x.shape[:-3]), *x.shape[-3:]))
    return view(graph, graph.call(kernel, folded, *settings), x.shape)


def binary(
    graph: Builder, kernel: str, left: Term, right: Term, *settings: object, dtype: torch.dtype | None = None
) -> Operand:
    dtype = dtype or common_dtype(left, right)
    left, right = (graph.cast(plain(graph, term), dtype) for term in (left, right))
    if left.rank or right.rank:
        return graph.call(kernel, left, right, *settings)
    return view(graph, graph.call(kernel, view(graph, left, (1,)), right, *settings), ())


def plain(graph: Builder, term: Any) -> Term:
    """The size of an input's axis becomes a tensor. One that is computed may be negative, and is refused."""
    return size_as_number(graph, term) if isinstance(term, Dynamic) and term.formula.is_Symbol else term


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(graph: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return binary(graph, "aten.add.Tensor", left, right, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(graph: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return binary(graph, "aten.sub.Tensor", left, right, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(graph: Builder, right: Term, left: Term, alpha: float) -> Operand:
    return subtract(graph, left, right, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def multiply(graph: Builder, left: Term, right: Term) -> Operand:
    return binary(graph, "aten.mul.Tensor", left, right)


@lowers(aten.div.Tensor, aten.div.Scalar)
@overridable
def divide(graph: Builder, left: Term, right: Term) -> Operand:
    return binary(graph, "aten.div.Tensor", left, right, dtype=torch.float32)


@lowers(aten.reciprocal.default)
def reciprocal(graph: Builder, x: Term) -> Operand:
    return divide(graph, 1, x)


@lowers(aten.minimum.default)
@overridable
def minimum(graph: Builder, left: Term, right: Term) -> Operand:
    return binary(graph, "aten.minimum.default", left, right)


@lowers(aten.maximum.default)
def maximum(graph: Builder, left: Term, right: Term) -> Operand:
    if (dtype := common_dtype(left, right)) == torch.int32:
        # Right even where the sum wraps around, which a negation of the lowest integer is not.
        return subtract(graph, add(graph, left, right), minimum(graph, left, right))
    negated = (negate(graph, term, dtype=dtype) for term in (left, right))
    return negate(graph, minimum(graph, *negated), dtype=dtype)


@lowers(aten.neg.default)
def negate(graph: Builder, x: Term, *, dtype: torch.dtype) -> Operand:
    return multiply(graph, x, -1) if dtype == torch.int32 else unary(graph, "aten.neg.default", x)


@lowers(aten.abs.default)
def absolute(graph: Builder, x: Operand, *, dtype: torch.dtype) -> Operand:
    if dtype == torch.int32:
        return maximum(graph, x, negate(graph, x, dtype=dtype))
    return unary(graph, "aten.abs.default", x)


@lowers(aten.log.default)
@overridable
def log(graph: Builder, x: Operand, base: float = math.e) -> Operand:
    return multiply(graph, unary(graph, "aten.log10.default", x), math.log(10, base))


@lowers(aten.log2.default)
def log2(graph: Builder, x: Operand) -> Operand:
    return log(graph, x, 2)


@lowers(aten.floor.default)
def floor(graph: Builder, x: Term) -> Operand:
    return binary(graph, "aten.div.Tensor_mode", x, 1.0, "floor")


@lowers(aten.ceil.default)
def ceil(graph: Builder, x: Term) -> Operand:
    return unary(graph, "aten.neg.default", binary(graph, "aten.div.Tensor_mode", x, -1.0, "floor"))
