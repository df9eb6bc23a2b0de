"""The input sizes that a dynamic program is valid for, and a search for those that break an assumption."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import sympy
import torch
from torch.utils._pytree import tree_map

from ptekit.exir_ext.torch_internals import ValueRanges, as_function, bound_sympy

# A point gives each size symbol a value.
Point = Mapping[sympy.Symbol, int]
# A span is the smallest and the largest value of a size.
Span = tuple[int, int]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A search tries every point if there are at most this many, and otherwise a sample of this many.
_MAX_POINTS = 20_000


@dataclass(frozen=True)
class Guard:
    """A condition on sizes."""

    formula: sympy.Basic
    # The file, line and code that caused the guard, if that was the model's own code.
    source: str = ""

    @property
    def symbols(self) -> tuple[sympy.Symbol, ...]:
        return tuple(sorted(self.formula.free_symbols, key=str))

    def holds_at(self, point: Point) -> bool:
        function, symbols = _compiled(self.formula)
        return _holds(function, [point[symbol] for symbol in symbols])


def _holds(condition: Callable[..., Any], sizes: list[int]) -> bool:
    try:
        return bool(condition(*sizes))
    except (ArithmeticError, ValueError):
        return False


@dataclass(frozen=True)
class Domain:
    """The points that lie within `spans` and meet every guard."""

    spans: Mapping[sympy.Symbol, Span] = field(default_factory=dict)
    # The sizes of the example inputs.
    example: Point = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()

    def __contains__(self, point: Point) -> bool:
        is_within = all(low <= point[symbol] <= high for symbol, (low, high) in self.spans.items())
        return is_within and all(guard.holds_at(point) for guard in self.guards)

    def given(self, guard: Guard) -> Self:
        """Returns the domain with one more guard."""
        return replace(self, guards=(*self.guards, guard))

    def starting_at(self, symbol: sympy.Symbol, low: int) -> Self:
        """Returns the domain with another lower bound for one symbol."""
        return replace(self, spans={**self.spans, symbol: (low, self.spans[symbol][1])})

    def bounds(self, formula: sympy.Basic) -> ValueRanges[Any]:
        """Returns bounds on a formula, by interval arithmetic over the spans."""
        return bound_sympy(formula, {symbol: ValueRanges(*span) for symbol, span in self.spans.items()})

    def proves(self, formula: sympy.Basic) -> bool:
        """Says whether a condition holds on the whole domain. False may also mean that no proof was found."""
        if not formula.free_symbols <= self.spans.keys():
            return False
        if self._is_always_true(formula):
            return True
        guard = Guard(formula)
        is_search_exhaustive = self._point_count(self._related_symbols(guard)) <= _MAX_POINTS
        return is_search_exhaustive and not self.counterexamples(guard)

    def counterexamples(self, guard: Guard) -> list[Point]:
        """Returns points of the domain at which a guard fails, smallest first.

        The search varies the guard's symbols and those that other guards tie to them. The rest keep the
        example's values.
        """
        if self._is_always_true(guard.formula):
            return []
        symbols = self._related_symbols(guard)
        # The guard is evaluated on plain tuples, since a point is slow to build.
        function, parameters = _compiled(guard.formula)
        positions = list(map(symbols.index, parameters))
        points = (
            {**self.example, **dict(zip(symbols, sizes, strict=True))}
            for sizes in self._grid(symbols, guard)
            if not _holds(function, [sizes[position] for position in positions])
        )
        failing: list[Point] = [point for point in points if point in self]
        return sorted(failing, key=lambda point: math.prod(point.values()))

    def nearest(self, point: Point) -> Point:
        """Returns a point of the domain that is close to this one."""
        if point in self:
            return point
        symbols = sorted({symbol for guard in self.guards for symbol in guard.symbols}, key=str)
        others = ({**point, **dict(zip(symbols, sizes, strict=True))} for sizes in self._grid(symbols))
        return min(
            (other for other in others if other in self),
            key=lambda other: sum(abs(other[symbol] - point[symbol]) for symbol in symbols),
            default=self.example,
        )

    def _is_always_true(self, formula: sympy.Basic) -> bool:
        try:
            return self.bounds(formula).lower is sympy.true
        except (AssertionError, KeyError, NotImplementedError, TypeError):
            # PyTorch has no interval arithmetic for some of its functions.
            return False

    def _related_symbols(self, guard: Guard) -> list[sympy.Symbol]:
        symbols = set(guard.symbols)
        for other in self.guards:
            if not symbols.isdisjoint(other.symbols):
                symbols.update(other.symbols)
        return sorted(symbols, key=str)

    def _point_count(self, symbols: Iterable[sympy.Symbol]) -> int:
        return math.prod(self.spans[symbol][1] - self.spans[symbol][0] + 1 for symbol in symbols)

    def _grid(self, symbols: list[sympy.Symbol], *guards: Guard) -> Iterator[tuple[int, ...]]:
        """Yields every combination of sizes for these symbols or, if there are too many, a sample.

        The sample favours sizes near the guards' constants, the bounds and the example.
        """
        spans = [self.spans[symbol] for symbol in symbols]
        if self._point_count(symbols) <= _MAX_POINTS:
            yield from itertools.product(*(range(low, high + 1) for low, high in spans))
            return
        constants = {
            abs(int(number))
            for guard in (*guards, *self.guards)
            for number in guard.formula.atoms(sympy.Integer)
        }
        favoured = [
            _near({*constants, *span, self.example[symbol]}, span)
            for symbol, span in zip(symbols, spans, strict=True)
        ]
        yield from itertools.islice(itertools.product(*favoured), _MAX_POINTS // 2)
        generator = random.Random(0)
        for _ in range(_MAX_POINTS // 2):
            yield tuple(
                generator.choice(sizes) if generator.random() < 0.5 else generator.randint(*span)
                for sizes, span in zip(favoured, spans, strict=True)
            )


def _near(numbers: Iterable[int], span: Span) -> list[int]:
    """Returns the sizes of a span that are within 1 of any of these numbers."""
    nearby = {number + step for number in numbers for step in (-1, 0, 1)}
    return sorted(size for size in nearby if span[0] <= size <= span[1])


@lru_cache(maxsize=4096)
def _compiled(formula: sympy.Basic) -> tuple[Callable[..., Any], tuple[sympy.Symbol, ...]]:
    """Returns a formula as a Python function, and the symbols that are the function's parameters."""
    symbols = Guard(formula).symbols
    return as_function(formula, symbols), symbols


def value_at(value: Any, point: Point) -> Any:
    """Replaces each symbolic number in a pytree by its value at a point."""

    def evaluate(number: Any) -> Any:
        if not isinstance(number, _SYMBOLIC):
            return number
        function, symbols = _compiled(number.node.expr)
        return number.node.pytype(function(*(point[symbol] for symbol in symbols)))

    return tree_map(evaluate, value)


def empty_at(value: Any, point: Point, device: str = "meta") -> Any:
    """Does what `value_at` does, and replaces each fake tensor by an empty one of its shape at the point."""

    def empty(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty(value_at(list(leaf.shape), point), dtype=leaf.dtype, device=device)
        return value_at(leaf, point)

    return tree_map(empty, value)
