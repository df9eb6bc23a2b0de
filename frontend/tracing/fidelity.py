"""Compares a trace with its module, by running both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import keep_values_from_before_assignments, written_placeholders
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.safeguards.ranges import Ranges, Span
from ptekit.frontend.tracing.eager import Changes, Inputs, copied, resized, run_eagerly, state_restored

# Enough for what one buffer hands to another to reach a result.
_CALLS_WITH_STATE = 3


@dataclass(frozen=True)
class RangeFault:
    text: str
    # If not, the user left that end of the range to tracing.
    was_asked_for: bool


class Fidelity:
    def __init__(self, module: torch.nn.Module, program: ExportedProgram, inputs: Inputs) -> None:
        self.module, self.program, self._inputs = module, program, inputs
        specs = programs.input_specs(program)
        self._state = {
            str(specs[node].target) for node in written_placeholders(program) if specs[node].target
        }

    def check_calls(self) -> list[str]:
        """Refuses inputs that eager does, and state that the trace treats otherwise. Returns warnings."""
        announce("running the model in eager PyTorch")
        _, changed = self._eager([self._inputs])
        if (state := self._state | set(changed.weights)) and not changed.attributes:
            expected, _ = self._eager(calls := [self._inputs] * _CALLS_WITH_STATE)
            if expected and not self._agrees(calls[: len(expected)], expected):
                raise PtekitError(
                    f"torch.export does not trace how the model changes {', '.join(sorted(state))}: over "
                    f"{len(expected)} calls, their results differ. Write to buffers in place, by one name"
                )
        return [
            f"the model changes its attribute {name}, and the program keeps the value that was traced: "
            "make it a buffer"
            for name in changed.attributes
        ]

    def range_fault(self, dims: Sequence[dict[int, Any]]) -> RangeFault | None:
        """`dims` has what the user asked for each input's axes."""
        ranges = Ranges(self.program)
        asked, widest = self._spans(ranges, dims)
        for symbol, (low, _) in widest.items():
            if (span := self.program.range_constraints.get(symbol)) and span.lower < low:
                self.program.range_constraints[symbol] = type(span)(low, span.upper)
        leaves, structure = tree_flatten(self._inputs)
        found = None
        for doubt in ranges.doubts(widest):
            inputs = tree_unflatten(list(map(resized, leaves, ranges.shapes_at(doubt.point))), structure)
            try:
                expected, _ = self._eager([inputs])
            except UsageError:
                continue
            cause = ranges.shape_fault(doubt.point)
            if not cause and expected and not self._agrees([inputs], expected):
                cause = "the model takes another path there than it did for the example"
            if cause:
                low, high = asked[doubt.symbol]
                where = f", at {doubt.source}" if doubt.source else ""
                found = RangeFault(
                    f"{ranges.size_text(doubt)}: {cause}{where}", low <= doubt.point[doubt.symbol] <= high
                )
                if found.was_asked_for:
                    break
        return found

    @staticmethod
    def _spans(
        ranges: Ranges, dims: Sequence[dict[int, Any]]
    ) -> tuple[dict[sympy.Symbol, Span], dict[sympy.Symbol, Span]]:
        """Those that were asked for, and the same with each open end taken as far as it goes."""
        asked, widest = dict(ranges.spans), dict(ranges.spans)
        by_input = dict(zip(ranges.inputs, dims, strict=False))
        for node, axis, size in ranges.dynamic_axes():
            if (symbol := size.node.expr) in asked and (dim := by_input.get(node, {}).get(axis)) is not None:
                low, high = (getattr(dim, end, None) for end in ("min", "max"))
                high = high if isinstance(high, int) else asked[symbol][1]
                asked[symbol] = (asked[symbol][0] if low is None else low, high)
                widest[symbol] = (2 if low is None else low, high)
        return asked, widest

    def _eager(self, calls: Sequence[Inputs]) -> tuple[list[Any], Changes]:
        """The results of as many calls as succeed, and what they changed."""
        results = []
        with state_restored(self.module, self._state) as changed:
            torch.default_generator.manual_seed(0)
            for inputs in calls:
                try:
                    results.append(copied(tree_leaves(run_eagerly(self.module, *copied(inputs)))))
                except UsageError as error:
                    # A custom operator may run in the runtime alone. A cache may be full after one call.
                    if not results and not isinstance(error.__cause__, NotImplementedError):
                        raise
                    break
        return results, changed

    def _agrees(self, calls: Sequence[Inputs], expected: list[Any]) -> bool:
        run = self._traced_function()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            try:
                actual = [copied(run(tree_leaves(copied(inputs)))) for inputs in calls]
                torch.testing.assert_close(
                    *map(_as_tensors, (actual, expected)), rtol=1e-2, atol=1e-3, equal_nan=True
                )
            except Exception:
                return False
        return True

    def _traced_function(self) -> Callable[[list[Any]], list[Any]]:
        """The graph without its guards, on its own copy of the state."""
        editor = Editor(program := programs.copy_program(self.program))
        if keep_values_from_before_assignments(editor):
            editor.commit()
        specs, weights = programs.input_specs(program), programs.weights(program)
        copies = {
            id(x): x.detach().clone() for node, x in weights.items() if specs[node].target in self._state
        }

        def run(inputs: list[Any]) -> list[Any]:
            given = iter(inputs)
            values = [
                next(given)
                if spec.kind == InputKind.USER_INPUT
                else copies.get(id(weights[node]), weights[node])
                for node, spec in specs.items()
            ]
            return tree_leaves(Interpreter(program.graph_module).run(*values, enable_io_processing=False))

        return run


def _as_tensors(results: list[Any]) -> list[Any]:
    return [
        torch.as_tensor(leaf) for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor | int | float)
    ]
