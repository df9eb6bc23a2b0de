"""Arithmetic between tensors, constants and numbers."""

import math

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import Operand
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import require

Term = Operand | float


def unary(graph: Builder, kernel: str, x: Term, *settings: object) -> Operand:
    """Calls a kernel of one tensor, which takes four axes at most."""
    x = graph.operand(x)
    folded = x if x.rank <= 4 else view(graph, x, (product(x.shape[:-3]), *x.shape[-3:]))
    return view(graph, graph.call(kernel, folded, *settings), x.shape)


def _binary(graph: Builder, kernel: str, left: Term, right: Term, *settings: object) -> Operand:
    left, right = graph.operand(left), graph.operand(right)
    if left.rank or right.rank:
        return graph.call(kernel, left, right, *settings)
    return view(graph, graph.call(kernel, view(graph, left, (1,)), right, *settings), ())


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(graph: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return _binary(graph, "aten.add.Tensor", left, right, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(graph: Builder, left: Term, right: Term, alpha: float = 1) -> Operand:
    return _binary(graph, "aten.sub.Tensor", left, right, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(graph: Builder, right: Term, left: Term, alpha: float) -> Operand:
    return subtract(graph, left, right, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def multiply(graph: Builder, left: Term, right: Term) -> Operand:
    return _binary(graph, "aten.mul.Tensor", left, right)


@lowers(aten.div.Tensor, aten.div.Scalar)
def divide(graph: Builder, left: Term, right: Term) -> Operand:
    return _binary(graph, "aten.div.Tensor", left, right)


@lowers(aten.reciprocal.default)
def reciprocal(graph: Builder, x: Term) -> Operand:
    return divide(graph, 1, x)


@lowers(aten.minimum.default)
def minimum(graph: Builder, left: Term, right: Term) -> Operand:
    return _binary(graph, "aten.minimum.default", left, right)


@lowers(aten.maximum.default)
def maximum(graph: Builder, left: Term, right: Term) -> Operand:
    negated = [unary(graph, "aten.neg.default", term) for term in (left, right)]
    return unary(graph, "aten.neg.default", minimum(graph, *negated))


@lowers(aten.log.default)
def log(graph: Builder, x: Operand) -> Operand:
    return multiply(graph, unary(graph, "aten.log10.default", x), math.log(10))


@lowers(aten.pow.Tensor_Scalar)
def power(graph: Builder, x: Operand, exponent: float) -> Operand:
    """By products and roots: the runtime's `pow` is wrong at zero and for negative numbers."""
    if exponent in (0.5, -0.5):
        return unary(graph, "aten.sqrt.default" if exponent > 0 else "aten.rsqrt.default", x)
    require(exponent in (-4, -3, -2, -1, 1, 2, 3, 4), "only roots and small whole powers are lowered")
    result = graph.operand(x)
    for _ in range(int(abs(exponent)) - 1):
        result = multiply(graph, result, x)
    return result if exponent > 0 else reciprocal(graph, result)
