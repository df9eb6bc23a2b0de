"""The least and the largest element of an integer tensor, as formulas in the inputs' sizes and values.

They prove what intervals cannot, such as that `arange(n)` indexes an axis of length n. And where they are
reached, as by `position + arange(n)`, a check of the two ends takes the place of a check of every element.
"""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import Checklist, is_single, keeps_all_elements
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem, result_index
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.intervals.rules import positions_among, rearranges

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}
_DEEPEST = 32


@dataclass(frozen=True)
class Extent:
    low: sympy.Expr
    high: sympy.Expr
    # Whether the tensor holds both ends, and is not merely bounded by them.
    is_reached: bool = True

    @property
    def is_single(self) -> bool:
        return bool(self.low == self.high)


def formula_of(number: int | torch.SymInt) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def extent_of(editor: Editor, checklist: Checklist, operand: Any, depth: int = 0) -> Extent | None:
    """Takes a node or a number. Returns None if nothing is known."""

    def inner(other: Any) -> Extent | None:
        return extent_of(editor, checklist, other, depth + 1)

    value: Any = operand.meta.get("val") if isinstance(operand, Node) else operand
    if isinstance(value, int | torch.SymInt):
        formula = formula_of(value)
        return Extent(formula, formula) if checklist.knows(formula) else None
    if not is_integer(value) or depth > _DEEPEST:
        return None
    if operand in editor.constants:
        interval = Interval.of_tensor(editor.constants[operand])
        return Extent(sympy.Integer(interval.low), sympy.Integer(interval.high))
    if is_single(operand) and (symbol := checklist.symbol_for_first_element(editor, operand)) is not None:
        return Extent(symbol, symbol)
    if keeps_all_elements(operand):
        return inner(first_input(operand))
    op = aten_op(operand)
    if op in _RANGES:
        args = arguments(operand)
        start, count, step = inner(args.get("start", 0)), inner(value.shape[0]), args.get("step", 1)
        if start and count and isinstance(step, int) and step > 0:
            return Extent(start.low, start.low + (count.low - 1) * step)
        return None
    if op in _SIGNS and arguments(operand)["alpha"] == 1:
        return _sum(inner(operand.args[0]), inner(operand.args[1]), _SIGNS[op])
    call, number = (first_input(operand), result_index(operand)) if is_getitem(operand) else (operand, 0)
    if (sizes := positions_among(call, number)) is not None:
        count = sympy.Mul(*map(formula_of, sizes))
        return Extent(sympy.Integer(0), count - 1, is_reached=False) if checklist.knows(count) else None
    if rearranges(call) and (whole := inner(first_input(call))):
        return replace(whole, is_reached=whole.is_single)
    return None


def _sum(one: Extent | None, other: Extent | None, sign: int) -> Extent | None:
    if not (one and other):
        return None
    low, high = (other.low, other.high) if sign > 0 else (-other.high, -other.low)
    is_reached = one.is_reached and other.is_reached and (one.is_single or other.is_single)
    return Extent(one.low + low, one.high + high, is_reached)
