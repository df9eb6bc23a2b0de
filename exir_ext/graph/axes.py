"""The dynamic axes of a program's inputs, and the domain of sizes for which its trace is valid."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.domain import Domain, Guard, Point, Span, value_at
from ptekit.exir_ext.graph.provenance import is_in_pytorch
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.patches.guards import guards_diverted
from ptekit.exir_ext.torch_internals import environment_of, guards_of, stored_guard_function

# The attribute of an ExportedProgram that holds its Domain. Copies and retraces keep it.
_DOMAIN = "ptekit_domain"


class AffineSize(NamedTuple):
    """A size that is written as `scale * symbol + offset`."""

    scale: int
    symbol: sympy.Expr
    offset: int


@dataclass(frozen=True)
class Axis:
    """One axis of an input tensor, with its symbolic size."""

    input: Node
    # The position of the input among the method's inputs.
    position: int
    # The index of the axis in the input's shape.
    number: int
    size: torch.SymInt

    @property
    def formula(self) -> sympy.Expr:
        return self.size.node.expr

    @property
    def affine(self) -> AffineSize:
        """Returns the parts of the size's formula. PyTorch allows an input's size only to be affine."""
        offset, term = self.formula.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        return AffineSize(int(scale), symbol, int(offset))

    @property
    def environment(self) -> ShapeEnv:
        return environment_of(self.size)

    def __str__(self) -> str:
        return f"axis {self.number} of {self.input.name}"


class InputAxes:
    """The axes of a program's inputs whose size is symbolic and has an upper bound."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self.inputs = programs.user_inputs(program)
        symbolic = [
            Axis(node, position, number, size)
            for position, node in enumerate(self.inputs)
            for number, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
            if isinstance(size, torch.SymInt) and is_bounded(size)
        ]
        self._axes = [axis for axis in symbolic if not axis.formula.is_number]
        # These axes were declared dynamic, but tracing specialized each to one size.
        self.fixed = [axis for axis in symbolic if axis.formula.is_number]
        # Maps each symbol to the axis from which its value is read. An axis whose size is the symbol itself
        # is preferred to one whose size is derived from it.
        self.axis_by_symbol: dict[sympy.Symbol, Axis] = {}
        for axis in self._axes:
            for symbol in sorted(axis.formula.free_symbols, key=str):
                chosen = self.axis_by_symbol.setdefault(symbol, axis)
                if axis.formula == symbol and chosen.formula != symbol:
                    self.axis_by_symbol[symbol] = axis

    def __iter__(self) -> Iterator[Axis]:
        return iter(self._axes)

    def declared_spans(self) -> dict[sympy.Symbol, Span]:
        """Returns each symbol's range as the program states it."""
        spans = {}
        for symbol, axis in self.axis_by_symbol.items():
            span = self._program.range_constraints.get(symbol, axis.environment.var_to_range[symbol])
            spans[symbol] = (int(span.lower), int(span.upper))
        return spans

    def example(self) -> Point:
        """Returns each symbol's value in the example inputs, limited to its upper bound."""
        sizes = {}
        for symbol, (_, high) in self.declared_spans().items():
            hint = self.axis_by_symbol[symbol].environment.backed_var_to_val.get(symbol, high)
            sizes[symbol] = min(int(hint), high)
        return sizes

    def guards(self) -> list[Guard]:
        """Returns the guards that tracing put on these axes, apart from guards on strides."""
        if not self._axes:
            return []
        stored = self._stored_guards()
        traced = guards_of(self._axes[0].size)
        guards: dict[sympy.Basic, Guard] = {}
        for formula, frame in [*traced, *((formula, None) for formula in stored)]:
            is_on_inputs = formula.free_symbols and formula.free_symbols <= self.axis_by_symbol.keys()
            if not is_on_inputs or "IsNonOverlappingAndDense" in str(formula):
                continue
            guard = Guard(formula, model_source_line(frame))
            # Of equal guards, one that knows its source line is preferred.
            if formula not in guards or (guard.source and not guards[formula].source):
                guards[formula] = guard
        return list(guards.values())

    def _stored_guards(self) -> list[sympy.Basic]:
        """Returns the guards of a loaded program, by running its guard function on its fake inputs."""
        inputs = [node.meta.get("val") for node in self.inputs]
        guards: list[sympy.Basic] = []
        if check := stored_guard_function(self._program, inputs):
            with guards_diverted(self._axes[0].environment, guards.append):
                check(*inputs)
        return guards

    def shapes_at(self, point: Point) -> list[list[int] | None]:
        """Returns the shape of each input at a point, or None for an input that is not a tensor."""
        values = (node.meta.get("val") for node in self.inputs)
        return [value_at(list(x.shape), point) if isinstance(x, torch.Tensor) else None for x in values]

    def has_empty_tensor(self, point: Point) -> bool:
        """Says whether some dynamic size in the graph comes to 0 at this point."""
        tensors = (x for node in self._program.graph.nodes for x in programs.tensors_of(node))
        sizes: list[Any] = [size for x in tensors for size in x.shape]
        formulas = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
        known = (size for size in formulas if size.free_symbols and size.free_symbols <= point.keys())
        return not all(Guard(formula >= 1).holds_at(point) for formula in known)

    def describe(self, point: Point, symbols: tuple[sympy.Symbol, ...]) -> str:
        """Describes the values of these symbols at a point, as in "axis 1 of x is 4"."""
        axes = [axis for symbol, axis in self.axis_by_symbol.items() if symbol in symbols]
        return " and ".join(f"{axis} is {value_at(axis.size, point)}" for axis in axes)


def model_source_line(frame: FrameSummary | None) -> str:
    """Returns a frame as `file:line: code`, or an empty string if the frame is inside PyTorch."""
    if frame is None or is_in_pytorch(frame.filename):
        return ""
    return f"{frame.filename}:{frame.lineno}: {frame.line}"


def settled_domain(program: ExportedProgram) -> Domain | None:
    """Returns the domain that `with_domain` attached to a program, if there is one."""
    return getattr(program, _DOMAIN, None)


def domain_of(program: ExportedProgram) -> Domain:
    """Returns the domain that is attached to a program, or else the one on which all its guards hold."""
    if domain := settled_domain(program):
        return domain
    axes = InputAxes(program)
    spans = {symbol: (max(low, 1), high) for symbol, (low, high) in axes.declared_spans().items()}
    return Domain(spans, axes.example(), tuple(axes.guards()))


def with_domain(program: ExportedProgram, domain: Domain) -> ExportedProgram:
    """Returns a shallow copy of a program, with a domain attached."""
    copied = copy.copy(program)
    setattr(copied, _DOMAIN, domain)
    return copied
