from collections.abc import Sequence

import torch

from ptekit.backends.vulkan.graph import Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import (
    ANY_DTYPE,
    ANY_LAYOUT,
    NUMBERS,
    Kind,
    Padding,
    kernel,
    require_no_fault,
)
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

_TAME = Padding.AS_FINITE_AS_INPUTS


def _names(*functions: str, overload: str = "default") -> list[str]:
    return [f"aten.{function}.{overload}" for function in functions]


@kernel(
    _names("abs", "neg", "sin", "cos", "tanh", "sigmoid", "hardsigmoid", "hardswish"),
    Kind.TENSOR,
    padding=_TAME,
    faults_on_other_layouts=True,
)
@kernel(_names("exp", "sqrt", "rsqrt", "log10"), Kind.TENSOR, faults_on_other_layouts=True)
# The shader is the tanh form, whatever the text says.
@kernel("aten.gelu.default", Kind.TENSOR, Kind.TEXT, padding=_TAME)
@kernel("aten.leaky_relu.default", Kind.TENSOR, Kind.NUMBER, padding=_TAME)
def unary(x: Operand, *_: object) -> Shape:
    require_no_fault(x.rank <= 4, "a function of one tensor aborts above rank 4")
    return x.shape


@kernel("aten.clamp.default", Kind.TENSOR, Kind.NUMBER, Kind.NUMBER, padding=_TAME)
def clamp(x: Operand, low: float, high: float) -> Shape:
    require(low <= high, "GLSL leaves a clamp with crossed bounds undefined")
    return unary(x)


def _exact_for_integers(left: Operand, *_: object) -> Sequence[Layout]:
    """A texture's shader multiplies by alpha as a float, which rounds integers above 2**24."""
    return [Layout.BUFFER] if left.dtype == torch.int32 else ANY_LAYOUT


_PAIR = (Kind.TENSOR, Kind.TENSOR)
_BOOL = [torch.bool]


@kernel(
    _names("add", "sub", overload="Tensor"),
    *_PAIR,
    Kind.NUMBER,
    layouts=_exact_for_integers,
    faults_on_other_layouts=True,
    padding=_TAME,
    dtypes=NUMBERS,
)
@kernel(
    ["aten.mul.Tensor", "aten.minimum.default"],
    *_PAIR,
    padding=_TAME,
    dtypes=NUMBERS,
    faults_on_other_layouts=True,
)
@kernel("aten.div.Tensor", *_PAIR, padding=Padding.FINITE)
# The shader is floor(x / y), whatever the text says. That is not PyTorch's floor division, but for y = 1.
@kernel("aten.div.Tensor_mode", *_PAIR, Kind.TEXT, padding=Padding.FINITE)
# Its `eq` takes floats within 1e-5 for equal.
@kernel(_names("lt", "le", "gt", "ge", overload="Tensor"), *_PAIR, dtypes=NUMBERS, gives=_BOOL)
@kernel(_names("bitwise_and", "bitwise_or", overload="Tensor"), *_PAIR, dtypes=_BOOL)
def binary(left: Operand, right: Operand, *_: object) -> Shape:
    require(left.rank or right.rank, "the runtime cannot broadcast two tensors of rank 0")
    return broadcast_shape(left, right)


def broadcast_shape(*operands: Operand) -> Shape:
    shape: list[Size] = []
    for axis in range(-max(operand.rank for operand in operands), 0):
        sizes = [operand.size(axis) for operand in operands if operand.size(axis) != 1] or [1]
        require(
            len(set(map(bound, sizes))) == 1,
            f"shapes {[operand.bounds for operand in operands]} do not broadcast",
        )
        shape.append(sizes[0])
    return tuple(shape)


@kernel("aten.where.self", Kind.CONDITION, *_PAIR, padding=Padding.FINITE)
def where(condition: Operand, left: Operand, right: Operand) -> Shape:
    require(
        condition.rank == left.rank == right.rank,
        "`where` resizes its result wrongly unless the ranks are equal",
    )
    return broadcast_shape(condition, left, right)


@kernel(_names("eq", "ne", overload="Scalar"), Kind.TENSOR, Kind.NUMBER, dtypes=NUMBERS, gives=_BOOL)
def equals_number(x: Operand, _: float) -> Shape:
    return x.shape


CONVERT = "dim_order_ops._to_dim_order_copy.default"


@kernel(CONVERT, Kind.TENSOR, *[Kind.NULL] * 6, layouts=[Layout.BUFFER], dtypes=ANY_DTYPE, gives=NUMBERS)
def convert(x: Operand, *_: None) -> Shape:
    return x.shape
