"""Sizes that may be dynamic, as plain values. Unlike SymInts, they can be compared without adding a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import sympy
import torch

from ptekit.exir_ext.torch_internals import FloorDiv, bound_sympy
from ptekit.exir_ext.verdict import require


@dataclass(frozen=True)
class Dynamic:
    """A size that is known only at run time. Two such sizes are equal if their formulas are."""

    formula: sympy.Expr
    # The size's value when every input is as large as it may be.
    bound: int = field(compare=False)
    # The operation and the two operands that gave the size, if it came from this class's arithmetic.
    origin: tuple[Callable[[Any, Any], Any], Size, Size] | None = field(
        default=None, compare=False, repr=False
    )

    def __add__(self, other: Size) -> Size:
        return _combine(operator.add, self, other)

    def __sub__(self, other: Size) -> Size:
        return _combine(operator.sub, self, other)

    def __rsub__(self, other: Size) -> Size:
        return _combine(operator.sub, other, self)

    def __mul__(self, other: Size) -> Size:
        return _combine(operator.mul, self, other)

    def __floordiv__(self, other: Size) -> Size:
        return _combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _combine(operator.floordiv, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Dynamic
Shape = tuple[Size, ...]


def bound(size: Size) -> int:
    """Returns a size's value when every input is as large as it may be."""
    return size.bound if isinstance(size, Dynamic) else size


def product(sizes: Shape) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def size_of(size: int | torch.SymInt) -> Size:
    """Converts a size of a fake tensor. Raises a Refusal for a size that memory cannot be planned for."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    ranges = _ranges(size)
    if formula.is_number:
        return int(formula)
    require(is_bounded(size), f"the size {formula} has no upper bound")
    at_bounds, largest = _extremes(formula, ranges)
    require(at_bounds == largest, f"the size {formula} may not be largest when the inputs are")
    return Dynamic(sympy.expand(formula), at_bounds)


def is_bounded(size: int | torch.SymInt) -> bool:
    """Says whether every symbol in a size has a finite upper bound."""
    return isinstance(size, int) or all(limits.upper.is_Integer for _, limits in _ranges(size))


def upper_bound(size: int | torch.SymInt) -> int | None:
    """Returns an upper bound on a size, by interval arithmetic, or None if it has no finite one."""
    if isinstance(size, int):
        return size
    largest = bound_sympy(size.node.expr, dict(_ranges(size))).upper
    return int(largest) if largest.is_Integer else None


def _ranges(size: torch.SymInt) -> tuple[tuple[sympy.Symbol, Any], ...]:
    environment: Any = size.node.shape_env
    return tuple((symbol, environment.var_to_range[symbol]) for symbol in size.node.expr.free_symbols)


@lru_cache(maxsize=4096)
def _extremes(formula: sympy.Expr, ranges: tuple[tuple[sympy.Symbol, Any], ...]) -> tuple[int, Any]:
    """Returns a formula's value at its symbols' upper bounds, and an upper bound on the formula itself."""
    at_bounds = formula.xreplace({symbol: limits.upper for symbol, limits in ranges})
    return int(at_bounds), bound_sympy(formula, dict(ranges)).upper


def _combine(operation: Callable[[Any, Any], Any], left: Size, right: Size) -> Size:
    formulas = [size.formula if isinstance(size, Dynamic) else sympy.Integer(size) for size in (left, right)]
    formula = FloorDiv(*formulas) if operation is operator.floordiv else sympy.expand(operation(*formulas))
    if formula.is_number:
        return int(formula)
    return Dynamic(formula, operation(bound(left), bound(right)), (operation, left, right))
