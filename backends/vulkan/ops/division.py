"""Whole quotients and remainders. A GPU's division is not exact, so what is left over corrects it."""

import math
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.arithmetic import Term, common_dtype, divide, minimum
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten

_LARGEST_WHOLE_FLOAT = 2.0**31 - 128
# A float has 24 digits, so the second round makes up for those of the quotient that the first one lacks.
_ROUNDS = 2


@lowers(aten.sign.default, aten.sgn.default)
def sign(graph: Builder, operand: Operand, *, dtype: torch.dtype) -> Operand:
    x = Formula.of(graph, operand)
    return (x > 0.0).choose(1.0, (x < 0.0).choose(-1.0, 0.0)).to(dtype).value


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default, aten.floor_divide.Scalar)
def quotient(graph: Builder, left: Term, right: Term, rounding: str | None = "floor") -> Operand:
    if rounding is None:
        return divide(graph, left, right)
    x, y, whole, rest = _divide_sizes(graph, left, right)
    beyond = whole + (rest > 0).choose(1, 0) if rounding == "floor" else whole
    if rounding == "trunc" and x.value.dtype == torch.float32:
        # PyTorch truncates the rounded quotient, which may have reached the next whole number.
        short = (abs(y) - rest) / abs(y)
        whole = beyond = (short < 0.5).choose((whole + 1.0 - short).floor(), whole)
    result = _differ_in_sign(x, y).choose(beyond * -1, whole)
    if x.value.dtype == torch.float32 and (isinstance(right, Operand) or right == 0):
        result = y.equals(0.0).choose(x / y, result)
    if rounding == "trunc" and graph.sensitivity.keeps_nans:
        result = (abs(x) < math.inf).choose(result, x / y)
    return result.value


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(graph: Builder, left: Term, right: Term) -> Operand:
    x, _, _, rest = _divide_sizes(graph, left, right)
    return (x < 0).choose(rest * -1, rest).value


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(graph: Builder, left: Term, right: Term) -> Operand:
    x, y, _, rest = _divide_sizes(graph, left, right)
    signed = (x < 0).choose(rest * -1, rest)
    return (_differ_in_sign(x, y) & (rest > 0)).choose(signed + y, signed).value


def _differ_in_sign(x: Formula, y: Formula) -> Formula:
    return ((x < 0) & (y > 0)) | ((x > 0) & (y < 0))


def _divide_sizes(graph: Builder, left: Term, right: Term) -> tuple[Formula, Formula, Formula, Formula]:
    """The two terms, then the quotient and the remainder of their magnitudes."""
    graph.keep_in_float32("a remainder needs every digit")
    dtype = common_dtype(left, right)
    x, y = Formula.of(graph, left, dtype), Formula.of(graph, right, dtype)
    divided = _divide_integers if dtype == torch.int32 else _divide_floats
    return x, y, *divided(graph, x, y)


def _divide_integers(graph: Builder, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """Works below zero, since the magnitude of the lowest integer fits only there."""
    rest, step = (Formula(graph, minimum(graph, each.value, (each * -1).value)) for each in (x, y))
    whole: Any = 0
    for _ in range(_ROUNDS):
        more = (rest / step).floor().clamp(high=_LARGEST_WHOLE_FLOAT).to(torch.int32)
        whole, rest = more + whole, rest - more * step
    change = (rest > 0).choose(-1, (rest <= step).choose(1, 0))
    return whole + change, change * step - rest


def _divide_floats(graph: Builder, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    rest, step = abs(x), abs(y)
    whole: Any = 0
    for _ in range(_ROUNDS):
        more = (rest / step).floor()
        whole, rest = more + whole, less_product(rest, more, step)
    change = (rest < 0).choose(-1, (rest >= step).choose(1, 0))
    graph.approximate("its remainder is exact only while the quotient is below 2**40")
    return whole + change, rest - change * step


def less_product(x: Formula, left: Formula, right: Formula) -> Formula:
    """`x - left * right` with no rounding of the product, by Dekker's halves."""

    def halves(whole: Formula) -> tuple[Formula, Formula]:
        spread = whole * (2.0**12 + 1)
        high = spread - (spread - whole)
        return high, whole - high

    (a, b), (c, d), product = halves(left), halves(right), left * right
    return x - product - (a * c - product + a * d + b * c + b * d)
