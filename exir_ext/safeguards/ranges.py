"""Finds the sizes of a dynamic input for which a trace does not hold. A file checks none of its assumptions.

Tracing takes every dynamic size for 2 or more, and records anything else that it assumes as a guard.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten_op, may_return_view
from ptekit.exir_ext.graph.provenance import describe, is_in_pytorch
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.torch_internals import FakeTensorMode, guards_of

Point = Mapping[sympy.Symbol, int]
# Both ends count.
Span = tuple[int, int]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Doubt:
    """A size that tracing did not allow for."""

    symbol: sympy.Symbol
    point: Point
    # The assumption that fails there and, if the model's own code made it, where.
    guard: Any = None
    source: str = ""


class Ranges:
    """Of a program's dynamic sizes. They must have upper bounds."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        specs = programs.input_specs(program)
        self.inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self._axes: dict[sympy.Symbol, tuple[Node, int]] = {}
        self.spans: dict[sympy.Symbol, Span] = {}
        self._example: dict[sympy.Symbol, int] = {}
        self._guards: list[tuple[Any, Any]] = []
        for node, axis, size in self.dynamic_axes():
            self._guards = guards_of(size)
            for symbol in sorted(size.node.expr.free_symbols - self.spans.keys(), key=str):
                span = program.range_constraints.get(symbol, size.node.shape_env.var_to_range[symbol])
                self._axes[symbol], self.spans[symbol] = (node, axis), (int(span.lower), int(span.upper))
                hint = size.node.hint if size.node.expr == symbol else None
                self._example[symbol] = min(int(hint or span.upper), int(span.upper))

    def dynamic_axes(self) -> Iterator[tuple[Node, int, Any]]:
        for node in self.inputs:
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt) and is_bounded(size):
                    yield node, axis, size

    def shapes_at(self, point: Point) -> list[list[int] | None]:
        """Of the inputs. None for one that is no tensor."""
        values = (node.meta.get("val") for node in self.inputs)
        return [
            _at(list(value.shape), point) if isinstance(value, torch.Tensor) else None for value in values
        ]

    def axis_name(self, symbol: sympy.Symbol) -> str:
        node, axis = self._axes[symbol]
        return f"axis {axis} of {node.name}"

    def size_text(self, doubt: Doubt) -> str:
        node, axis = self._axes[doubt.symbol]
        return f"{self.axis_name(doubt.symbol)} is {_at(node.meta['val'].shape[axis], doubt.point)}"

    def doubts(self, spans: Mapping[sympy.Symbol, Span]) -> Iterator[Doubt]:
        """Size 1, and the ends of what each guard excludes, with the other sizes as in the example."""
        for symbol, (low, high) in spans.items():
            guards = [(guard, frame) for guard, frame in self._guards if symbol in guard.free_symbols]
            numbers = {abs(int(number)) for guard, _ in guards for number in guard.atoms(sympy.Integer)}
            marks = {1, 2, low, high, (low + high) // 2, *self.spans[symbol], *numbers}
            sizes = sorted(
                {size for mark in marks for size in range(mark - 1, mark + 2) if max(low, 1) <= size <= high}
            )
            points = {size: {**self._example, symbol: size} for size in sizes}
            found = {
                size: Doubt(symbol, points[size])
                for size in sizes[:1]
                if size < max(2, self.spans[symbol][0])
            }
            for guard, frame in guards:
                failing = [size for size in sizes if _fails(guard, points[size])]
                is_own = frame and not is_in_pytorch(frame.filename)
                source = f"{frame.filename}:{frame.lineno}: {frame.line}" if is_own else ""
                for size in failing[:1] + failing[-1:]:
                    if not (size in found and found[size].source):
                        found[size] = Doubt(symbol, points[size], guard, source)
            yield from found.values()

    def shape_fault(self, point: Point) -> str | None:
        """The first call whose result would not have the traced shape. Only views clip or drop axes."""
        for node in (node for graph in programs.graphs(self._program) for node in graph.nodes):
            op = aten_op(node)
            if hasattr(op, "is_view") and may_return_view(op) and not programs.is_static(node):
                # A call that fails is for the caller to find. A size that depends on data stays unknown.
                with suppress(Exception):
                    args, kwargs = map_arg(
                        (node.args, node.kwargs), lambda read: _outline(read.meta["val"], point)
                    )
                    actual, traced = (
                        [list(x.shape) for x in tree_leaves(value)]
                        for value in (op(*args, **kwargs), _outline(node.meta["val"], point))
                    )
                    if actual != traced:
                        shape, expected = (str(shapes)[1:-1] for shapes in (actual, traced))
                        return f"{describe(node)} gives the shape {shape}, but was traced to give {expected}"
        return None

    def runs_at(self, point: Point) -> bool:
        """If not, these sizes are no valid input in PyTorch either."""
        try:
            with FakeTensorMode(), torch.no_grad():
                values = [
                    _outline(node.meta["val"], point, "cpu") for node in programs.input_specs(self._program)
                ]
                Interpreter(self._program.graph_module).run(*values, enable_io_processing=False)
        except Exception:
            return False
        return True


def check_ranges(program: ExportedProgram) -> list[str]:
    """For a program whose module is not at hand. It refuses what is wrong, and returns warnings."""
    ranges, warnings = Ranges(program), {}
    # A range that tracing has narrowed leaves a guard that fails below it.
    for doubt in ranges.doubts({symbol: (min(low, 2), high) for symbol, (low, high) in ranges.spans.items()}):
        is_in_range = doubt.point[doubt.symbol] >= ranges.spans[doubt.symbol][0]
        if doubt.guard is None and not is_in_range:
            continue
        fault = ranges.shape_fault(doubt.point)
        if fault and doubt.guard is None and ranges.runs_at(doubt.point):
            raise PtekitError(
                f"the program would be wrong where {ranges.size_text(doubt)}: {fault}. "
                "Start its range at 2 or more"
            )
        if doubt.guard is not None and (doubt.source or (fault and ranges.runs_at(doubt.point))):
            warnings[doubt.guard] = (
                f"the program is not valid where {ranges.size_text(doubt)}, and does not check it: "
                + (fault or f"tracing assumed {doubt.guard} at {doubt.source}")
            )
    return list(warnings.values())


def _fails(guard: Any, point: Point) -> bool:
    try:
        return bool(guard.xreplace(_as_sympy(point)) == sympy.false)
    except ZeroDivisionError:
        return True


def _as_sympy(point: Point) -> dict[sympy.Symbol, sympy.Integer]:
    return {symbol: sympy.Integer(size) for symbol, size in point.items()}


def _at(value: Any, point: Point) -> Any:
    def evaluate(size: Any) -> Any:
        return (
            size.node.pytype(size.node.expr.xreplace(_as_sympy(point)))
            if isinstance(size, _SYMBOLIC)
            else size
        )

    return tree_map(evaluate, value)


def _outline(value: Any, point: Point, device: str = "meta") -> Any:
    def outline(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty(_at(list(leaf.shape), point), dtype=leaf.dtype, device=device)
        return _at(leaf, point)

    return tree_map(outline, value)
