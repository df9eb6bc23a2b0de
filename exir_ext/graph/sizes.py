"""Sizes that may be dynamic, as plain values. Unlike SymInts, they can be compared without adding a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import sympy
import torch

from ptekit.exir_ext.torch_internals import FloorDiv, ValueRanges, as_function, bound_sympy
from ptekit.exir_ext.verdict import require

# A formula in one symbol is bounded by trying each value of the symbol, if there are at most this many.
_MOST_VALUES_TRIED = 2**14
_INT32 = ValueRanges(-(2**31), 2**31 - 1)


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
    converted, limits = _with_limits(size)
    require(bound(converted) == limits.upper, f"the size {size} may not be largest when the inputs are")
    return converted


def number_of(number: torch.SymInt) -> Size:
    """Converts an integer that is computed from sizes. Unlike a size, it may fall as the inputs grow."""
    converted, limits = _with_limits(number)
    require(bound(converted) == limits.upper or limits.issubset(_INT32), "a size does not fit 32 bits")
    return converted


def _with_limits(size: torch.SymInt) -> tuple[Size, ValueRanges[Any]]:
    """Returns a symbolic integer as a plain value, with bounds on it."""
    require(is_bounded(size), f"the size {size} has no upper bound")
    return _converted(size.node.expr, _ranges(size))


def is_bounded(size: int | torch.SymInt) -> bool:
    """Says whether every symbol in a size has a finite upper bound."""
    return isinstance(size, int) or all(limits.upper.is_Integer for _, limits in _ranges(size))


def upper_bound(size: int | torch.SymInt) -> int | None:
    """Returns an upper bound on a size, by interval arithmetic, or None if it has no finite one."""
    if isinstance(size, int):
        return size
    largest = bound_sympy(size.node.expr, dict(_ranges(size))).upper
    if not largest.is_Integer and is_bounded(size):
        # The interval of a divisor holds 0, as in the size that a view gives a padded axis.
        largest = _with_limits(size)[1].upper
    return int(largest) if largest.is_Integer else None


def upper_bound_from_zero(number: int | torch.SymInt) -> int | None:
    """Does what `upper_bound` does, but lets each size be as small as 0.

    Tracing records a range that starts at 0 or 1 as starting at 2, which matters for `512 - n`.
    """
    if isinstance(number, int):
        return number
    ranges = {symbol: ValueRanges(0, limits.upper) for symbol, limits in _ranges(number)}
    largest = bound_sympy(number.node.expr, ranges).upper
    return int(largest) if largest.is_Integer else None


def _ranges(size: torch.SymInt) -> tuple[tuple[sympy.Symbol, Any], ...]:
    environment: Any = size.node.shape_env
    return tuple((symbol, environment.var_to_range[symbol]) for symbol in size.node.expr.free_symbols)


@lru_cache(maxsize=4096)
def _converted(
    formula: sympy.Expr, ranges: tuple[tuple[sympy.Symbol, Any], ...]
) -> tuple[Size, ValueRanges[Any]]:
    plain = sympy.expand(formula.replace(_is_remainder, _as_difference))
    at_bounds = int(formula.xreplace({symbol: limits.upper for symbol, limits in ranges}))
    if plain.is_number:
        return at_bounds, ValueRanges(at_bounds, at_bounds)
    limits = bound_sympy(formula, dict(ranges))
    for equivalent in (plain, formula):
        if limits.upper != at_bounds:
            limits &= _tight_bounds(equivalent, dict(ranges))
    return Dynamic(plain, at_bounds), limits


def _is_remainder(term: sympy.Basic) -> bool:
    return type(term).__name__ in ("Mod", "PythonMod")


def _as_difference(remainder: sympy.Expr) -> sympy.Expr:
    """Writes a remainder with a quotient. Then `n + -n % 8` becomes a plain multiple of 8."""
    dividend, divisor = map(sympy.expand, remainder.args)
    return dividend - divisor * FloorDiv(dividend, divisor)


def _tight_bounds(formula: sympy.Expr, ranges: dict[sympy.Symbol, Any]) -> ValueRanges[Any]:
    """Bounds a formula by interval arithmetic, after trying every value of each part that has one symbol.

    Intervals alone would take the two uses of `n` in `n + max(8 - n, 0)` to be independent.
    """

    def with_parts_named(term: sympy.Expr) -> sympy.Expr:
        if not term.args:
            return term
        if len(term.free_symbols) == 1 and term.is_integer:
            (symbol,) = term.free_symbols
            values = range(int(ranges[symbol].lower), int(ranges[symbol].upper) + 1)
            if len(values) <= _MOST_VALUES_TRIED and (results := _results(term, symbol, values)):
                name = sympy.Dummy(integer=True)
                ranges[name] = ValueRanges(int(min(results)), int(max(results)))
                return name
        return term.func(*map(with_parts_named, term.args))

    return bound_sympy(with_parts_named(formula), ranges)


def _results(formula: sympy.Expr, symbol: sympy.Symbol, values: range) -> list[int]:
    """Evaluates a formula at each value where it is defined. At the others, the model itself would fail."""
    function = as_function(formula, [symbol])
    results = []
    for value in values:
        with suppress(ArithmeticError, ValueError):
            results.append(function(value))
    return results


def _combine(operation: Callable[[Any, Any], Any], left: Size, right: Size) -> Size:
    formulas = [size.formula if isinstance(size, Dynamic) else sympy.Integer(size) for size in (left, right)]
    formula = FloorDiv(*formulas) if operation is operator.floordiv else sympy.expand(operation(*formulas))
    if formula.is_number:
        return int(formula)
    return Dynamic(formula, operation(bound(left), bound(right)), (operation, left, right))
