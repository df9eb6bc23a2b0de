"""Kernels that work element by element."""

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
    words,
)
from ptekit.backends.vulkan.kernels.kernel import kernel as any_kernel
from ptekit.backends.vulkan.kernels.parameter import MASK, NULL, NUMBER, TENSOR, TEXT
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound
from ptekit.exir_ext.verdict import require

GELU = "aten.gelu.default"
CONVERT = "dim_order_ops._to_dim_order_copy.default"
WIDEN_BYTES = "quantized_decomposed.dequantize_per_tensor.default"
# Of that kernel, which ignores all but the first two.
UNSCALED = {"scale": 1.0, "zero": 0, "low": -128, "high": 127, "dtype": None, "result_dtype": None}
# Of the conversion, which takes its dtype from its result.
UNUSED_SETTINGS = dict.fromkeys(("dtype", "layout", "device", "pin_memory", "non_blocking", "dim_order"))

kernel = partial(any_kernel, is_pointwise=True)
_TAME = Padding.AS_FINITE_AS_INPUTS
_ONE = {"x": TENSOR}
_PAIR = {"left": TENSOR, "right": TENSOR}
_BOOL = [torch.bool]


@kernel(
    [
        *(aten.abs.default, aten.neg.default, aten.sin.default, aten.cos.default, aten.tanh.default),
        *(aten.sigmoid.default, aten.hardsigmoid.default, aten.hardswish.default),
    ],
    _ONE,
    padding=_TAME,
    faults_on_other_layouts=True,
)
@kernel([aten.sqrt.default, aten.rsqrt.default, aten.log10.default], _ONE, faults_on_other_layouts=True)
@kernel(aten.exp.default, _ONE, faults_on_other_layouts=True, precision=Precision.FLOAT32)
# Which way a tie goes is left to the GPU.
@kernel(aten.round.default, _ONE, padding=_TAME, faults_on_other_layouts=True, precision=Precision.FLOAT32)
# Release 1.6.0 computes the form that is named. The pinned commit always computes the tanh form.
@kernel(GELU, {**_ONE, "form": TEXT}, reference=lambda x, form: aten.gelu(x, approximate=form), padding=_TAME)
@kernel(aten.leaky_relu.default, {**_ONE, "slope": NUMBER}, padding=_TAME)
def unary(x: Operand, **_: object) -> Shape:
    require_no_fault(x.rank <= 4, "a function of one tensor aborts above rank 4")
    return x.shape


@kernel(aten.clamp.default, {**_ONE, "low": NUMBER, "high": NUMBER}, padding=_TAME)
def clamp(x: Operand, low: float, high: float) -> Shape:
    require(low <= high, "GLSL leaves a clamp with crossed bounds undefined")
    return unary(x)


def _exact_for_integers(left: Operand, **_: object) -> Sequence[Layout]:
    """A texture's shader multiplies by alpha as a float, which rounds integers above 2**24."""
    return [Layout.BUFFER] if left.dtype == torch.int32 else list(Layout)


def _wide_for_squares(left: Operand, right: Operand) -> Precision:
    return Precision.FLOAT32 if left is right else Precision.INHERITS


def _broadcasting(left: Operand, right: Operand, **_: object) -> list[str]:
    return words(broadcast=left.bounds != right.bounds)


@kernel(
    [aten.add.Tensor, aten.sub.Tensor],
    {**_PAIR, "alpha": NUMBER},
    layouts=_exact_for_integers,
    faults_on_other_layouts=True,
    padding=_TAME,
    dtypes=NUMBERS,
    variant=_broadcasting,
)
@kernel(
    aten.mul.Tensor,
    _PAIR,
    padding=_TAME,
    dtypes=NUMBERS,
    faults_on_other_layouts=True,
    precision=_wide_for_squares,
    variant=_broadcasting,
)
@kernel(aten.minimum.default, _PAIR, padding=_TAME, dtypes=NUMBERS, faults_on_other_layouts=True)
@kernel(aten.div.Tensor, _PAIR, padding=Padding.FINITE, variant=_broadcasting)
# Whatever the text says. That is not PyTorch's floor division, but for a divisor of 1.
@kernel(
    aten.div.Tensor_mode,
    {**_PAIR, "rounding": TEXT},
    reference=lambda left, right, rounding: (left / right).floor(),
    padding=Padding.FINITE,
    precision=Precision.FLOAT32,
)
# Its `eq` takes floats within 1e-5 for equal.
@kernel(
    [aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor],
    _PAIR,
    dtypes=NUMBERS,
    gives=_BOOL,
    precision=Precision.FLOAT32,
)
@kernel([aten.bitwise_and.Tensor, aten.bitwise_or.Tensor], _PAIR, dtypes=_BOOL)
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


@kernel(aten.where.self, {"condition": MASK, **_PAIR}, padding=Padding.FINITE)
def where(condition: Operand, left: Operand, right: Operand) -> Shape:
    require(
        condition.rank == left.rank == right.rank,
        "`where` resizes its result wrongly unless the ranks are equal",
    )
    return broadcast_shape(condition, left, right)


@kernel(
    [aten.eq.Scalar, aten.ne.Scalar],
    {**_ONE, "number": NUMBER},
    dtypes=NUMBERS,
    gives=_BOOL,
    precision=Precision.FLOAT32,
)
@kernel(
    CONVERT,
    _ONE | dict.fromkeys(UNUSED_SETTINGS, NULL),
    # Storing the result converts it.
    reference=lambda x, **_: x,
    layouts=[Layout.BUFFER],
    dtypes=ANY_DTYPE,
    gives=NUMBERS,
    precision=Precision.FLOAT32,
)
def same_shape(x: Operand, **_: object) -> Shape:
    return x.shape


@any_kernel(
    WIDEN_BYTES,
    _ONE | {name: NULL if value is None else NUMBER for name, value in UNSCALED.items()},
    reference=lambda x, scale, zero, **_: (x.view(torch.int8).float() - zero) * scale,
    layouts=[Layout.BUFFER],
    dtypes=[torch.uint8],
    gives=[torch.float32],
    precision=Precision.FLOAT32,
)
def signed_bytes(x: Operand, **_: object) -> Shape:
    """Bytes enter four to a word. Without 8-bit storage, a texture would get those above 127 wrong."""
    require(0 < x.rank <= 4, "bytes enter with one to four axes")
    return x.shape
