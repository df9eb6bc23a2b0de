"""Finds the least and the largest element of an integer tensor, as formulas in the inputs' sizes and values.

These extents prove what intervals cannot, such as that `arange(n)` indexes an axis of length n. Where a
tensor attains both ends, as `position + arange(n)` does, a check of the two ends replaces a check of every
element.
"""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import Checklist, has_one_element, keeps_all_elements
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem, result_index
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.intervals.rules import positions_among, rearranges

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Extent:
    """Symbolic bounds on a tensor's elements."""

    low: sympy.Expr
    high: sympy.Expr
    # Whether the tensor holds both ends, and is not merely bounded by them.
    is_tight: bool = True

    @property
    def is_one_value(self) -> bool:
        return bool(self.low == self.high)


def formula_of(number: int | torch.SymInt) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def extent_of(editor: Editor, checklist: Checklist, operand: Any, depth: int = 0) -> Extent | None:
    """Returns the extent of a node or of a number, or None if nothing is known of it."""

    def recurse(other: Any) -> Extent | None:
        return extent_of(editor, checklist, other, depth + 1)

    value: Any = operand.meta.get("val") if isinstance(operand, Node) else operand
    if isinstance(value, int | torch.SymInt):
        formula = formula_of(value)
        return Extent(formula, formula) if checklist.knows(formula) else None
    if not is_integer(value) or depth > _MAX_DEPTH:
        return None
    if operand in editor.constants:
        interval = Interval.of_tensor(editor.constants[operand])
        return Extent(sympy.Integer(interval.low), sympy.Integer(interval.high))
    if has_one_element(operand):
        symbol = checklist.symbol_for_first_element(editor, operand)
        if symbol is not None:
            return Extent(symbol, symbol)
    if keeps_all_elements(operand):
        return recurse(first_input(operand))
    op = aten_op(operand)
    if op in _RANGES:
        args = arguments(operand)
        start = recurse(args.get("start", 0))
        count = recurse(value.shape[0])
        step = args.get("step", 1)
        if start and count and isinstance(step, int) and step > 0:
            return Extent(start.low, start.low + (count.low - 1) * step)
        return None
    if op in _SIGNS and arguments(operand)["alpha"] == 1:
        return _sum(recurse(operand.args[0]), recurse(operand.args[1]), _SIGNS[op])
    call = first_input(operand) if is_getitem(operand) else operand
    sizes = positions_among(call, result_index(operand) if is_getitem(operand) else 0)
    if sizes is not None:
        count = sympy.Mul(*map(formula_of, sizes))
        return Extent(sympy.Integer(0), count - 1, is_tight=False) if checklist.knows(count) else None
    if rearranges(call) and (source := recurse(first_input(call))):
        return replace(source, is_tight=source.is_one_value)
    return None


def _sum(one: Extent | None, other: Extent | None, sign: int) -> Extent | None:
    if not (one and other):
        return None
    low, high = (other.low, other.high) if sign > 0 else (-other.high, -other.low)
    is_tight = one.is_tight and other.is_tight and (one.is_one_value or other.is_one_value)
    return Extent(one.low + low, one.high + high, is_tight)
