"""Settles the input sizes that a file accepts, by testing a trace at the sizes where its assumptions fail.

Tracing assumes that every dynamic size is 2 or more, and records any other assumption as a guard. Where an
assumption fails, there are three cases. If the model rejects the input, the file must reject it too. If the
trace is still right, the assumption is dropped. If the trace is wrong, the export is refused.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import InputAxes, settled_domain, with_domain
from ptekit.exir_ext.graph.domain import Domain, Guard, Point, Span, empty_at
from ptekit.exir_ext.graph.operators import aten_op, may_return_view
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.safeguards.paths import ModelPath
from ptekit.exir_ext.torch_internals import FakeTensorMode, has_named_dim

# How many of the points at which a guard fails are ranked, and how many of the best are then run.
_POINTS_RANKED = 200
_POINTS_RUN = 4
# The most further traces that are made to find the guards in other branches.
_MOST_RETRACES = 6
# The most symbolic runs that are made to find the model's branches on size 1.
_MOST_PATHS = 32
# How many points of such a branch are run, if its further conditions cannot be seen.
_POINTS_SWEPT = 256


class WrongInRange(PtekitError):
    """The error for a trace that is wrong at sizes which the model accepts, within the requested range."""


@dataclass(frozen=True)
class Trial:
    """The result of running a model and its trace at one point."""

    # Whether the model takes inputs of these sizes.
    is_valid: bool
    # How the trace differs from the model, if it does.
    fault: str | None = None


class DomainSearch:
    """The search for the domain on which a trace is right.

    `open_ended` has the symbols whose range may start at 2, if size 1 is wrong or empties a tensor. `run`
    compares the model with its trace at a point. `guards_at` traces the model again, with a point as its
    example, and returns the guards. `path_at` runs the model on symbolic sizes, and returns the conditions
    that it tests at a point.
    """

    def __init__(
        self,
        axes: InputAxes,
        spans: Mapping[sympy.Symbol, Span],
        open_ended: Container[sympy.Symbol],
        run: Callable[[Point], Trial],
        guards_at: Callable[[Point], Sequence[Guard]] = lambda _: (),
        path_at: Callable[[Point], ModelPath] = lambda _: ModelPath(),
    ) -> None:
        self.domain = Domain(spans, axes.example())
        self._axes = axes
        self._open_ended = open_ended
        self._run = run
        self._guards_at = guards_at
        self._path_at = path_at
        self._retraces = 0
        # A point on the other side of each of the model's own conditions.
        self._other_sides: list[Point] = []
        self._trials: dict[tuple[int, ...], Trial] = {}

    def settle(self, guards: Sequence[Guard]) -> Domain:
        """Returns the domain, or raises WrongInRange."""
        for guard in guards:
            self._try_dropping_guard(guard, guards)
        for symbol in self.domain.spans:
            self._settle_lower_bound(symbol)
        if len(self.domain.spans) > 1:
            self._try_ones_with_other_sizes()
            self._explore_branches_on_size_one()
        return self.domain

    def _try_dropping_guard(self, guard: Guard, guards: Sequence[Guard]) -> None:
        """Adds a guard to the domain, unless the trace proves to be right where the guard fails."""
        points = _spread(self.domain.counterexamples(guard), _POINTS_RANKED)
        if not points:
            if not self.domain.proves(guard.formula):
                self.domain = self.domain.given(guard)
            return
        # Points where the fewest guards fail are preferred, since the model may reject an input because of
        # another guard.
        failures = [sum(1 for other in guards if not other.holds_at(point)) for point in points]
        isolated = [point for point, count in zip(points, failures, strict=True) if count == min(failures)]
        tried = [points[0], *_spread(isolated, _POINTS_RUN)]
        valid = [point for point in tried if self._is_valid(point, guard)]
        if not valid and self.domain.counterexamples(guard):
            self.domain = self.domain.given(guard)
        elif guard.source:
            self._other_sides += valid[-1:]
            self._follow_other_branch(guard, guards, valid)

    def _follow_other_branch(self, guard: Guard, guards: Sequence[Guard], valid: list[Point]) -> None:
        """Tries the further conditions that the model tests where its own guard fails, as in an `and`."""
        # Tracing would fix an axis whose example has size 1.
        example = next((point for point in valid if min(point.values()) > 1), None)
        if example is None or self._retraces == _MOST_RETRACES:
            return
        self._retraces += 1
        known = {formula for other in guards for formula in (other.formula, sympy.Not(other.formula))}
        further = [other for other in self._guards_at(example) if other.source and other.formula not in known]
        for other in further:
            self._try_dropping_guard(
                Guard(sympy.Or(guard.formula, other.formula), other.source), [*guards, *further]
            )

    def _settle_lower_bound(self, symbol: sympy.Symbol) -> None:
        """Raises a symbol's lower bound to the first size that the model accepts."""
        example = self.domain.example
        low = self.domain.spans[symbol][0]
        traced_low = self._axes.axis_by_symbol[symbol].environment.var_to_range[symbol].lower
        if low >= max(traced_low, 2):
            return
        if symbol in self._open_ended and self._axes.has_empty_tensor({**example, symbol: 1}):
            low = 2
            self.domain = self.domain.starting_at(symbol, low)
        sizes = [size for size in range(low, example[symbol]) if {**example, symbol: size} in self.domain]

        def is_valid(size: int) -> bool:
            return self._is_valid({**example, symbol: size}, Guard(symbol >= 2))

        if not sizes or is_valid(sizes[0]):
            return
        # Usually the second size is valid, which saves the binary search.
        is_second_valid = len(sizes) > 1 and is_valid(sizes[1])
        first_valid = 1 if is_second_valid else bisect_left(sizes, True, key=is_valid)
        self.domain = self.domain.starting_at(symbol, sizes[first_valid - 1] + 1)

    def _try_ones_with_other_sizes(self) -> None:
        """Tries each axis at size 1, with the others at their ends and in each of the model's branches.

        A test for size 1 leaves no guard, also where it is inside one of PyTorch's operators.
        """
        least = {symbol: low for symbol, (low, _) in self.domain.spans.items()}
        largest = {symbol: high for symbol, (_, high) in self.domain.spans.items()}
        # This guard only names the axes for a message.
        guard = Guard(sympy.Add(*least) > len(least))
        for symbol in [symbol for symbol, low in least.items() if low == 1]:
            for point in (least, largest, *self._other_sides):
                self._is_valid({**point, symbol: 1}, guard)

    def _explore_branches_on_size_one(self) -> None:
        """Tries each path through the model's own code that is taken only where some size is 1.

        This is concolic testing: each condition of a known path is negated in turn, the conditions before it
        are kept, and a point that meets them all shows a further path.
        """
        if all(low > 1 for low, _ in self.domain.spans.values()):
            return
        explored: set[frozenset[sympy.Basic]] = set()
        example = self.domain.example
        first_path = self._path_at(example)
        starts = [*self._other_sides, *self._try_other_branches(example, first_path, explored)]
        # Each point comes with the path from which it branches off.
        pending = deque((point, first_path) for point in starts)
        visited = {self._key(example)}
        while pending and len(visited) < _MOST_PATHS:
            point, parent = pending.popleft()
            if self._key(point) in visited or point not in self.domain:
                continue
            visited.add(self._key(point))
            path = self._path_at(point)
            if 1 in point.values():
                self._try_end_of_path(point, path, parent)
            pending.extend((other, path) for other in self._try_other_branches(point, path, explored))

    def _try_other_branches(
        self, point: Point, path: ModelPath, explored: set[frozenset[sympy.Basic]]
    ) -> list[Point]:
        """Tries the unexplored branches off a path that need a size of 1, and returns a point in each."""
        next_points = []
        for count, condition in enumerate(path.conditions):
            earlier = path.conditions[:count]
            prefix = frozenset(guard.formula for guard in earlier)
            branch = prefix | {sympy.Not(condition.formula)}
            explored.add(prefix | {condition.formula})
            if branch in explored:
                continue
            explored.add(branch)
            points = self._domain_around(point, earlier).counterexamples(condition)
            # Tracing has recorded a guard for a branch that larger sizes take too.
            if not all(1 in other.values() for other in points):
                continue
            guard = Guard(sympy.And(*branch), condition.source)
            tried = _spread(points, _POINTS_RUN)
            valid = [other for other in tried if self._is_valid(other, guard)]
            candidates = [other for other in valid or tried if other in self.domain]
            next_points += candidates[-1:]
        return next_points

    def _try_end_of_path(self, point: Point, path: ModelPath, parent: ModelPath) -> None:
        """Handles a path on size 1 that ends in an error, or that has conditions which cannot be seen."""
        formulas = [condition.formula for condition in path.conditions]
        guard = Guard(sympy.And(*formulas), _last_source([*parent.conditions, *path.conditions]))
        if not self._is_valid(point, guard):
            if path.rejects_input and point in self.domain:
                elsewhere = sympy.Or(*map(sympy.Not, formulas))
                self.domain = self.domain.given(Guard(elsewhere, guard.source))
        elif path.untracked - parent.untracked:
            # This fails everywhere, so its counterexamples are all the sizes of the untracked axes.
            largest_sum = sum(self.domain.spans[symbol][1] for symbol in path.untracked)
            impossible = Guard(sympy.Add(*path.untracked) > largest_sum)
            points = self._domain_around(point, path.conditions).counterexamples(impossible)
            guard = Guard(sympy.And(guard.formula, sympy.Not(impossible.formula)), guard.source)
            for other in _spread(points, _POINTS_SWEPT):
                self._is_valid(other, guard)

    def _domain_around(self, point: Point, conditions: Sequence[Guard]) -> Domain:
        """Returns the part of the domain that meets these conditions, with `point` for its example."""
        return replace(self.domain, example=point, guards=(*self.domain.guards, *conditions))

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple(point[symbol] for symbol in self.domain.spans)

    def _is_valid(self, point: Point, guard: Guard) -> bool:
        """Says whether the model accepts a point of the domain, and raises if the trace is wrong there.

        A trace that is wrong where an open-ended symbol of `guard` is 1 makes that symbol start at 2 instead.
        """
        if point not in self.domain:
            return False
        key = self._key(point)
        if key not in self._trials:
            self._trials[key] = self._run(point)
        trial = self._trials[key]
        if not trial.fault:
            return trial.is_valid
        ones = [symbol for symbol in guard.symbols if point[symbol] == 1 and symbol in self._open_ended]
        if ones:
            for symbol in ones:
                self.domain = self.domain.starting_at(symbol, 2)
            return False
        where = f", at {guard.source}" if guard.source else ""
        raise WrongInRange(
            f"the program would be wrong where {self._axes.describe(point, guard.symbols)}: "
            f"{trial.fault}{where}. Leave such sizes out of the range, or give them a method of their own"
        )


def _last_source(guards: Sequence[Guard]) -> str:
    return next((guard.source for guard in reversed(guards) if guard.source), "")


def _spread(points: list[Point], count: int) -> list[Point]:
    """Picks the first point, the last, and others evenly between them."""
    if len(points) <= count:
        return points
    return [points[step * (len(points) - 1) // (count - 1)] for step in range(count)]


def with_settled_domain(program: ExportedProgram) -> ExportedProgram:
    """Settles the domain of a program whose module is not available, from its shapes alone."""
    if settled_domain(program):
        return program
    axes = InputAxes(program)
    declared = axes.declared_spans()
    # `Dim.DYNAMIC(min=1)` is recorded as starting at 2, and PyTorch's own checks let 1 through.
    open_ended = {
        symbol
        for symbol, (low, _) in declared.items()
        if low == 2 and not has_named_dim(axes.axis_by_symbol[symbol].size)
    }
    spans = {
        symbol: (1 if symbol in open_ended else max(low, 1), high) for symbol, (low, high) in declared.items()
    }

    def run(point: Point) -> Trial:
        fault = shape_fault(program, point)
        # Running the graph is slow, so it is done only where there is a sign that it would fail.
        is_doubtful = fault or axes.has_empty_tensor(point)
        if is_doubtful and not _runs_at(program, point):
            return Trial(is_valid=False)
        return Trial(is_valid=True, fault=fault)

    search = DomainSearch(axes, spans, open_ended, run)
    traced = Domain({symbol: (max(low, 2), high) for symbol, (low, high) in spans.items()}, axes.example())
    guards_to_try = []
    for guard in axes.guards():
        # With no module, nothing says what the result should be where such a guard fails.
        if traced.counterexamples(guard) or (guard.source and not search.domain.proves(guard.formula)):
            search.domain = search.domain.given(guard)
        else:
            guards_to_try.append(guard)
    return with_domain(program, search.settle(guards_to_try))


def shape_fault(program: ExportedProgram, point: Point) -> str | None:
    """Describes the first call whose result would not have the traced shape at a point.

    Only views are tested, since only they clip or drop axes.
    """
    for node in (node for graph in programs.graphs(program) for node in graph.nodes):
        op = aten_op(node)
        if hasattr(op, "is_view") and may_return_view(op) and not programs.is_static(node):
            # A call that fails is for the caller to find. A size that depends on data stays unknown.
            with suppress(Exception):
                args, kwargs = map_arg(
                    (node.args, node.kwargs), lambda operand: empty_at(operand.meta["val"], point)
                )
                actual = _shapes_text(op(*args, **kwargs))
                traced = _shapes_text(empty_at(node.meta["val"], point))
                if actual != traced:
                    return f"{describe(node)} gives the shape {actual}, but was traced to give {traced}"
    return None


def _shapes_text(tensors: object) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tree_leaves(tensors))


def _runs_at(program: ExportedProgram, point: Point) -> bool:
    """Says whether the graph runs at a point. If it does not, PyTorch rejects these sizes too."""
    try:
        with FakeTensorMode(), torch.no_grad():
            values = [empty_at(node.meta["val"], point, "cpu") for node in programs.input_specs(program)]
            Interpreter(program.graph_module).run(*values, enable_io_processing=False)
    except Exception:
        return False
    return True
