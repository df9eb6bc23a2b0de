"""Rounded quotients and remainders. A GPU's division is inexact, so the remainder is used to correct it."""

import math

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.arithmetic import Term, common_dtype, divide, minimum
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten

# The largest float32 that fits an int32.
_LARGEST_INT32_FLOAT = 2.0**31 - 128
# A float32 has 24 bits of precision, so a second round finds the quotient's bits that the first lacks.
_ROUNDS = 2


@lowers(aten.sign.default, aten.sgn.default)
def sign(builder: Builder, operand: Operand, *, dtype: torch.dtype) -> Operand:
    x = Formula.of(builder, operand)
    return (x > 0.0).choose(1.0, (x < 0.0).choose(-1.0, 0.0)).to(dtype).value


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default, aten.floor_divide.Scalar)
def quotient(builder: Builder, left: Term, right: Term, rounding: str | None = "floor") -> Operand:
    if rounding is None:
        return divide(builder, left, right)
    x, y, count, residue = _divide_magnitudes(builder, left, right)
    # The magnitude of the result where that is negative.
    negative_count = count
    if rounding == "floor":
        negative_count = count + (residue > 0).choose(1, 0)
    elif x.value.dtype == torch.float32:
        # PyTorch truncates the rounded quotient, which may have reached the next integer.
        gap = (abs(y) - residue) / abs(y)
        count = (gap < 0.5).choose((count + 1.0 - gap).floor(), count)
        negative_count = count
    result = _differ_in_sign(x, y).choose(negative_count * -1, count)
    if x.value.dtype == torch.float32 and (isinstance(right, Operand) or right == 0):
        result = y.equals(0.0).choose(x / y, result)
    if rounding == "trunc" and builder.sensitivity.keeps_nans:
        result = (abs(x) < math.inf).choose(result, x / y)
    return result.value


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(builder: Builder, left: Term, right: Term) -> Operand:
    x, _, _, residue = _divide_magnitudes(builder, left, right)
    return (x < 0).choose(residue * -1, residue).value


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(builder: Builder, left: Term, right: Term) -> Operand:
    x, y, _, residue = _divide_magnitudes(builder, left, right)
    signed = (x < 0).choose(residue * -1, residue)
    return (_differ_in_sign(x, y) & (residue > 0)).choose(signed + y, signed).value


def _differ_in_sign(x: Formula, y: Formula) -> Formula:
    return ((x < 0) & (y > 0)) | ((x > 0) & (y < 0))


def _divide_magnitudes(
    builder: Builder, left: Term, right: Term
) -> tuple[Formula, Formula, Formula, Formula]:
    """Returns the two terms, then the integer quotient and the remainder of their magnitudes."""
    builder.keep_in_float32("a remainder needs full precision")
    dtype = common_dtype(left, right)
    x = Formula.of(builder, left, dtype)
    y = Formula.of(builder, right, dtype)
    if dtype == torch.int32:
        return x, y, *_divide_integers(builder, x, y)
    return x, y, *_divide_floats(builder, x, y)


def _divide_integers(builder: Builder, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """Divides the magnitudes. It works on their negations, since the lowest integer has no positive one."""
    residue = Formula(builder, minimum(builder, x.value, (x * -1).value))
    divisor = Formula(builder, minimum(builder, y.value, (y * -1).value))
    count: Formula | int = 0
    for _ in range(_ROUNDS):
        estimate = (residue / divisor).floor().clamp(high=_LARGEST_INT32_FLOAT).to(torch.int32)
        count = estimate + count
        residue = residue - estimate * divisor
    correction = (residue > 0).choose(-1, (residue <= divisor).choose(1, 0))
    return count + correction, correction * divisor - residue


def _divide_floats(builder: Builder, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    residue = abs(x)
    divisor = abs(y)
    count: Formula | int = 0
    for _ in range(_ROUNDS):
        estimate = (residue / divisor).floor()
        count = estimate + count
        residue = subtract_product(residue, estimate, divisor)
    correction = (residue < 0).choose(-1, (residue >= divisor).choose(1, 0))
    builder.approximate("its remainder is exact only while the quotient is below 2**40")
    return count + correction, residue - correction * divisor


def subtract_product(x: Formula, left: Formula, right: Formula) -> Formula:
    """Returns `x - left * right` without rounding the product, by Dekker's algorithm."""

    def split(value: Formula) -> tuple[Formula, Formula]:
        """Returns two floats of 12 significant bits each, whose sum is the value."""
        spread = value * (2.0**12 + 1)
        high = spread - (spread - value)
        return high, value - high

    left_high, left_low = split(left)
    right_high, right_low = split(right)
    product = left * right
    difference = x - product
    error = left_high * right_high - product + left_high * right_low + left_low * right_high
    return difference - (error + left_low * right_low)
