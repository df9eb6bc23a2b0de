"""Expressions that a file evaluates at run time, from its tensors' sizes and first elements."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch

from ptekit.exir_ext.safeguards.size_arithmetic import IN_PRIMITIVES, PRIMITIVES


@dataclass(frozen=True)
class Input:
    """One of the method's inputs."""

    position: int


@dataclass(frozen=True)
class Anchored:
    """A tensor that the method computes, identified by the number of its anchor."""

    number: int


Source: TypeAlias = Input | Anchored


@dataclass(frozen=True)
class Size:
    """The size of a tensor along one axis."""

    source: Source
    axis: int


@dataclass(frozen=True)
class FirstElement:
    source: Source


@dataclass(frozen=True)
class Remembered:
    """An integer variable that keeps its value from call to call, and starts at 0."""

    name: str


@dataclass(frozen=True)
class Primitive:
    """A call of one of the runtime's scalar operators."""

    op: Any
    args: tuple["Term", ...]


Term: TypeAlias = Size | FirstElement | Remembered | Primitive | bool | int | float


class Inexpressible(Exception):
    """The error for a term that the runtime has no operators to compute."""


def apply(op: Any, *args: Any) -> Term:
    """Returns the term for one of Python's operators, with Python's meaning."""
    if op in PRIMITIVES:
        return Primitive(op, args)
    term = IN_PRIMITIVES[op](apply, *args) if op in IN_PRIMITIVES else NotImplemented
    if term is NotImplemented:
        raise Inexpressible(getattr(op, "__name__", str(op)))
    return term


def between(low: Term, term: Term, high: Term) -> Term:
    return apply(operator.and_, apply(operator.ge, term, low), apply(operator.le, term, high))


def leaves_of(term: Term) -> list[Term]:
    if isinstance(term, Primitive):
        return [leaf for arg in term.args for leaf in leaves_of(arg)]
    return [term]


def sources_of(term: Term) -> set[Source]:
    return {leaf.source for leaf in leaves_of(term) if isinstance(leaf, Size | FirstElement)}


def from_formula(formula: sympy.Basic, symbols: Mapping[sympy.Symbol, Term]) -> Term:
    """Translates one of tracing's formulas, given the term for each of its symbols."""
    if formula.is_Symbol:
        return symbols[formula]
    if formula in (sympy.true, sympy.false):
        return bool(formula)
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    args = [from_formula(arg, symbols) for arg in formula.args]
    name = type(formula).__name__
    if name not in _FUNCTIONS:
        raise Inexpressible(name)
    op = _FUNCTIONS[name]
    if len(args) == 1:
        return apply(op, *args)
    return reduce(lambda left, right: apply(op, left, right), args)


# Python's operator for each function in a formula, by the name of its class in SymPy or in PyTorch.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Abs": operator.abs,
    "Identity": operator.pos,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "ToFloat": torch.sym_float,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
}
