"""Compares a trace with its module, by running both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import keep_values_from_before_assignments, written_placeholders
from ptekit.exir_ext.graph.axes import Axis, InputAxes, model_source_line, with_domain
from ptekit.exir_ext.graph.domain import Domain, Guard, Point, Span
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.evaluation import agree, stateful_function
from ptekit.exir_ext.safeguards.paths import ModelPath, path_at
from ptekit.exir_ext.safeguards.ranges import DomainSearch, Trial, WrongInRange, shape_fault
from ptekit.exir_ext.torch_internals import ValueRanges, line_that_fixed
from ptekit.frontend.eager.running import (
    Inputs,
    copied,
    resized,
    run_seeded,
    state_restored,
    varied,
    with_integers,
)
from ptekit.frontend.export.tracing.hidden_state import HiddenState
from ptekit.frontend.export.tracing.named_dims import ties_among
from ptekit.frontend.export.tracing.sequences import sequences_kept_whole

# For each input, what the user asked for each of its axes.
Dims = Sequence[dict[int, Any]]

# So many calls are enough for a value that one buffer hands to another to reach a result.
_CALLS_WITH_STATE = 3


def written_weights(program: ExportedProgram) -> set[str]:
    """Returns the names of the buffers and parameters that a program writes to."""
    specs = programs.input_specs(program)
    return {str(specs[node].target) for node in written_placeholders(program) if specs[node].target}


class Fidelity:
    """Compares one trace with the module that it was traced from, over several calls and sizes."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram, inputs: Inputs) -> None:
        self._module = module
        self._program = program
        self._inputs = inputs
        self._axes = InputAxes(program)
        self._state = written_weights(program)
        # A custom operator may run in the runtime alone. Then only shapes can be compared.
        self._has_eager_kernels = True

    def check_state(self, hidden: HiddenState) -> None:
        """Refuses a trace that treats the model's state otherwise than the model does."""
        weights = self._state | set(hidden.changed_weights)
        if not (weights or hidden.read):
            return
        count = _CALLS_WITH_STATE + hidden.depth
        calls = [self._inputs, *(varied(self._inputs, seed) for seed in range(1, count))]
        expected = self._eager(calls)
        if len(expected) < count:
            # The model rejects some of the varied inputs, so the example is repeated instead.
            calls = [self._inputs] * count
            expected = self._eager(calls)
        if self._agrees(calls[: len(expected)], expected):
            return
        if hidden.read:
            raise hidden.refusal(f"no trace does what it does over {len(expected)} calls")
        raise PtekitError(
            f"torch.export does not trace how the model changes {', '.join(sorted(weights))}: over "
            f"{len(expected)} calls, their results differ. Write to buffers in place, by one name"
        )

    def with_settled_domain(self, dims: Dims, trace: Callable[[Inputs], ExportedProgram]) -> ExportedProgram:
        """Returns the program with the sizes that it is right for, or raises WrongInRange.

        `trace` traces the module as it was traced for this program, from another example.
        """
        self._check_fixed_axes(dims)
        spans, open_ended = self._asked_spans(dims)

        def guards_at(point: Point) -> list[Guard]:
            try:
                guards = InputAxes(trace(self._resized(self._axes.shapes_at(point)))).guards()
            except PtekitError:
                return []
            # A symbol is named after its input and its axis, so it is the same in each trace.
            return [guard for guard in guards if set(guard.symbols) <= spans.keys()]

        search = DomainSearch(
            self._axes, spans, open_ended, self._trial, guards_at, partial(self._path, spans)
        )
        for tie in ties_among(self._axes, dims):
            search.domain = search.domain.given(tie)
        domain = search.settle(self._axes.guards())
        self._restate_ranges(domain)
        return with_domain(self._program, domain)

    def _asked_spans(self, dims: Dims) -> tuple[dict[sympy.Symbol, Span], set[sympy.Symbol]]:
        """Returns the ranges as the user wrote them, and the symbols for which no lower bound was given."""
        declared = self._axes.declared_spans()
        lows: dict[sympy.Symbol, list[int]] = {symbol: [] for symbol in declared}
        highs: dict[sympy.Symbol, list[int]] = {symbol: [] for symbol in declared}
        for axis in self._axes:
            dim = _dim_of(axis, dims)
            scale, symbol, offset = axis.affine
            if symbol not in declared:
                continue
            if isinstance(low := getattr(dim, "min", None), int):
                # This divides rounding up.
                lows[symbol].append(-((offset - low) // scale))
            if isinstance(high := getattr(dim, "max", None), int):
                highs[symbol].append((high - offset) // scale)
        spans = {
            symbol: (max([1, *lows[symbol]]), min(highs[symbol], default=high))
            for symbol, (_, high) in declared.items()
        }
        return spans, {symbol for symbol in declared if not lows[symbol]}

    def _restate_ranges(self, domain: Domain) -> None:
        """Undoes what tracing did to the ranges for guards that were not needed. They bound memory."""
        constraints = self._program.range_constraints
        for symbol, (low, high) in domain.spans.items():
            ranges = self._axes.axis_by_symbol[symbol].environment.var_to_range
            ranges[symbol] = ValueRanges(ranges[symbol].lower, max(ranges[symbol].upper, high))
            if symbol in constraints:
                constraints[symbol] = ValueRanges(min(constraints[symbol].lower, low), high)

    def _check_fixed_axes(self, dims: Dims) -> None:
        """Refuses a trace that fixed an axis with a range, unless the model takes no other size there."""
        for axis in self._axes.fixed:
            if other := self._other_valid_size(axis, dims):
                source = model_source_line(line_that_fixed(axis.size))
                where = f", at {source}" if source else ""
                raise WrongInRange(
                    f"torch.export fixes {axis} at {axis.formula}{where}, and the "
                    f"model takes {other} too. A Python loop over an axis does that, and "
                    "so does int() of a size, or a function that takes no dynamic one, such as hann_window. "
                    "Export with a fixed size, or a method for each size"
                )

    def _other_valid_size(self, axis: Axis, dims: Dims) -> int | None:
        """Returns a size in the axis's range, other than the traced one, that the model accepts."""
        dim = _dim_of(axis, dims)
        if not isinstance(getattr(dim, "max", None), int):
            return None
        size = int(axis.formula)
        asked = range(max(dim.min or 1, 1), dim.max + 1)
        # The model may need the axes that were declared alike to change together.
        tied = [fixed for fixed in self._axes.fixed if fixed.formula == size and _dim_of(fixed, dims) == dim]
        groups = [[axis], tied] if len(tied) > 1 else [[axis]]
        for other in dict.fromkeys([size - 1, size + 1, size // 2, 2 * size]):
            if other in asked and any(self._eager([self._with_size(group, other)]) for group in groups):
                return other
        return None

    def _with_size(self, axes: Sequence[Axis], size: int) -> Inputs:
        shapes = self._axes.shapes_at(self._axes.example())
        for axis in axes:
            (shapes[axis.position] or [])[axis.number] = size
        return self._resized(shapes)

    def _resized(self, shapes: Sequence[list[int] | None]) -> Inputs:
        leaves, structure = tree_flatten(self._inputs)
        return tree_unflatten(list(map(resized, leaves, shapes)), structure)

    def _path(self, spans: dict[sympy.Symbol, Span], point: Point) -> ModelPath:
        leaves, structure = tree_flatten(copied(self._inputs))

        def run(symbolic_leaves: list[Any]) -> None:
            args, kwargs = tree_unflatten(symbolic_leaves, structure)
            self._module(*args, **kwargs)

        with state_restored(self._module, self._state), sequences_kept_whole():
            return path_at(run, leaves, self._axes, spans, point)

    def _trial(self, point: Point) -> Trial:
        """Says whether the model accepts the sizes at a point, and whether the trace is right there."""
        inputs = self._resized(self._axes.shapes_at(point))
        count = 2 if self._state else 1
        # The example's own indices may be too large here, which says nothing against these sizes.
        fallbacks = (inputs, with_integers(inputs, 0), with_integers(inputs, 1))
        attempts = [[varied(inputs, seed + 1) for seed in range(count)]]
        attempts += [[fallback] * count for fallback in fallbacks]
        for calls in attempts:
            if (expected := self._eager(calls)) or not self._has_eager_kernels:
                fault = shape_fault(self._program, point)
                if not fault and not self._agrees(calls[: len(expected)], expected):
                    fault = "the model takes another path there than it did for the example"
                return Trial(is_valid=True, fault=fault)
        return Trial(is_valid=False)

    def _eager(self, calls: Sequence[Inputs]) -> list[Any]:
        """Returns the results of as many calls as succeed."""
        results = []
        with state_restored(self._module, self._state):
            for inputs in calls:
                try:
                    results.append(run_seeded(self._module, inputs))
                except UsageError as error:
                    if isinstance(error.__cause__, NotImplementedError):
                        self._has_eager_kernels = False
                    break
        return results

    def _agrees(self, calls: Sequence[Inputs], expected: list[Any]) -> bool:
        """Says whether the trace gives the expected results when it is given the calls in order."""
        program = programs.copy_program(self._program)
        editor = Editor(program)
        if keep_values_from_before_assignments(editor):
            editor.commit()
        run = stateful_function(program)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            for inputs, results in zip(calls, expected, strict=True):
                torch.default_generator.manual_seed(0)
                try:
                    actual = run(*tree_leaves(copied(inputs)))
                except Exception:
                    return False
                if not agree(actual, results):
                    return False
        return True


def _dim_of(axis: Axis, dims: Dims) -> Any:
    return dims[axis.position].get(axis.number) if axis.position < len(dims) else None
