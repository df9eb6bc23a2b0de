"""Elementwise kernels."""

from collections.abc import Sequence
from functools import partial

import torch

from ptekit.backends.vulkan.ir import Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import (
    ANY_DTYPE,
    NUMBERS,
    Padding,
    Precision,
    require_no_fault,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.kernel import kernel as any_kernel
from ptekit.backends.vulkan.kernels.parameter import MASK, NULL, NUMBER, TENSOR, TEXT
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

GELU = "aten.gelu.default"
CONVERT = "dim_order_ops._to_dim_order_copy.default"
# The arguments that `CONVERT` ignores. It takes the dtype from its result.
UNUSED_SETTINGS = dict.fromkeys(("dtype", "layout", "device", "pin_memory", "non_blocking", "dim_order"))

kernel = partial(any_kernel, is_pointwise=True)
_KEEPS_FINITE = Padding.AS_FINITE_AS_INPUTS
_UNARY = {"x": TENSOR}
_BINARY = {"left": TENSOR, "right": TENSOR}
_BOOL = [torch.bool]


@kernel(
    [
        *(aten.abs.default, aten.neg.default, aten.sin.default, aten.cos.default, aten.tanh.default),
        *(aten.sigmoid.default, aten.hardsigmoid.default, aten.hardswish.default),
    ],
    _UNARY,
    padding=_KEEPS_FINITE,
    faults_on_other_layouts=True,
)
@kernel([aten.sqrt.default, aten.rsqrt.default, aten.log10.default], _UNARY, faults_on_other_layouts=True)
@kernel(aten.exp.default, _UNARY, faults_on_other_layouts=True, precision=Precision.FLOAT32)
# GLSL leaves it to the GPU which way a tie is rounded.
@kernel(
    aten.round.default,
    _UNARY,
    padding=_KEEPS_FINITE,
    faults_on_other_layouts=True,
    precision=Precision.FLOAT32,
)
# Release 1.6.0 computes the approximation that `form` names. The pinned commit always uses tanh.
@kernel(
    GELU,
    {**_UNARY, "form": TEXT},
    reference=lambda x, form: aten.gelu(x, approximate=form),
    padding=_KEEPS_FINITE,
)
@kernel(aten.leaky_relu.default, {**_UNARY, "slope": NUMBER}, padding=_KEEPS_FINITE)
def unary(x: Operand, **_: object) -> Shape:
    require_no_fault(x.rank <= 4, "a function of one tensor aborts above rank 4")
    return x.shape


@kernel(aten.clamp.default, {**_UNARY, "low": NUMBER, "high": NUMBER}, padding=_KEEPS_FINITE)
def clamp(x: Operand, low: float, high: float) -> Shape:
    require(low <= high, "GLSL leaves a clamp with crossed bounds undefined")
    return unary(x)


def _add_layouts(left: Operand, **_: object) -> Sequence[Layout]:
    """Keeps integers in buffers: the texture shader multiplies by a float alpha, which rounds above 2**24."""
    return [Layout.BUFFER] if left.dtype == torch.int32 else list(Layout)


def _multiply_precision(left: Operand, right: Operand) -> Precision:
    """Keeps a square in float32, since it easily overflows fp16."""
    return Precision.FLOAT32 if left is right else Precision.INHERITS


def _broadcast_variant(left: Operand, right: Operand, **_: object) -> list[str]:
    return variant_labels(broadcast=left.bounds != right.bounds)


@kernel(
    [aten.add.Tensor, aten.sub.Tensor],
    {**_BINARY, "alpha": NUMBER},
    layouts=_add_layouts,
    faults_on_other_layouts=True,
    padding=_KEEPS_FINITE,
    dtypes=NUMBERS,
    variant=_broadcast_variant,
)
@kernel(
    aten.mul.Tensor,
    _BINARY,
    padding=_KEEPS_FINITE,
    dtypes=NUMBERS,
    faults_on_other_layouts=True,
    precision=_multiply_precision,
    variant=_broadcast_variant,
)
@kernel(aten.minimum.default, _BINARY, padding=_KEEPS_FINITE, dtypes=NUMBERS, faults_on_other_layouts=True)
@kernel(aten.div.Tensor, _BINARY, padding=Padding.FINITE, variant=_broadcast_variant)
# It floors the float quotient whatever `rounding` says. That equals PyTorch's floor division only for a
# divisor of 1.
@kernel(
    aten.div.Tensor_mode,
    {**_BINARY, "rounding": TEXT},
    reference=lambda left, right, rounding: (left / right).floor(),
    padding=Padding.FINITE,
    precision=Precision.FLOAT32,
)
# The runtime's `eq` of two tensors is left out, since it takes floats within 1e-5 for equal.
@kernel(
    [aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor],
    _BINARY,
    dtypes=NUMBERS,
    first_result_dtypes=_BOOL,
    precision=Precision.FLOAT32,
)
@kernel([aten.bitwise_and.Tensor, aten.bitwise_or.Tensor], _BINARY, dtypes=_BOOL)
def binary(left: Operand, right: Operand, **_: object) -> Shape:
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


@kernel(aten.where.self, {"condition": MASK, **_BINARY}, padding=Padding.FINITE)
def where(condition: Operand, left: Operand, right: Operand) -> Shape:
    require(
        condition.rank == left.rank == right.rank,
        "`where` resizes its result wrongly unless the ranks are equal",
    )
    return broadcast_shape(condition, left, right)


@kernel(
    [aten.eq.Scalar, aten.ne.Scalar],
    {**_UNARY, "number": NUMBER},
    dtypes=NUMBERS,
    first_result_dtypes=_BOOL,
    precision=Precision.FLOAT32,
)
@kernel(
    CONVERT,
    _UNARY | dict.fromkeys(UNUSED_SETTINGS, NULL),
    # Storing the result converts it.
    reference=lambda x, **_: x,
    layouts=[Layout.BUFFER],
    dtypes=ANY_DTYPE,
    first_result_dtypes=NUMBERS,
    precision=Precision.FLOAT32,
)
def same_shape(x: Operand, **_: object) -> Shape:
    return x.shape
