"""Decides which int64 calls a backend may compute in 32 bits, and checks what that decision assumes.

Intervals are propagated from what is known: constants, sizes, and inputs that are checked as indices. Nothing
is known of any other integer input, of state, or of floats that are cast to integers. Each such unknown is
assumed to lie in a range that holds its example with much room to spare. If a call could then overflow 32
bits, it stays on the CPU, with everything that depends on the same unknown. For the other unknowns, the range
is widened as far as possible, and checked.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.checks.assembly import LONGEST_AXIS
from ptekit.exir_ext.checks.checklist import Checklist, has_one_element
from ptekit.exir_ext.checks.kinds import Holds, Indexes
from ptekit.exir_ext.checks.terms import between
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import domain_of
from ptekit.exir_ext.graph.branches import is_in_branch
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, family, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import file_and_line, mark, marked, source_line
from ptekit.exir_ext.graph.state import updates
from ptekit.exir_ext.intervals.analysis import Intervals, dtype_range
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.intervals.rules import is_cast, rearranges
from ptekit.exir_ext.torch_internals import is_fake, schema_of

_INT32 = Interval.of_dtype(torch.int32)
# The widest interval that a check of indices can enforce.
_CHECKABLE = Interval(-LONGEST_AXIS, LONGEST_AXIS - 1)
# The range that is first assumed. It exceeds the largest vocabulary, context or image.
_DEFAULT_RANGE = Interval(-(2**20), 2**20 - 1)
_MASK = Interval(0, 1)
# State that starts below _LARGEST_START and grows by at most _SLOW_GROWTH in a call, as a count of tokens
# does, stays within 32 bits for a quarter of a million calls.
_LARGEST_START = 2**30
_SLOW_GROWTH = 2**12
# The key of the mark that `needs_64_bits` reads.
_NEEDS_64_BITS = "ptekit_needs_64_bits"
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_not"}


def needs_64_bits(node: Node) -> str | None:
    """Returns why a call, or the call that it was decomposed from, cannot be computed in 32 bits."""
    return marked(node, _NEEDS_64_BITS)


@dataclass(frozen=True)
class Assumption:
    """An interval in which a tensor's elements must lie for the backend's results to be exact."""

    # This is an input, a cast of floats, or the next value of a state tensor.
    tensor: Node
    interval: Interval
    subject: str

    def __str__(self) -> str:
        return (
            f"{self.subject} is from {self.interval.low} to {self.interval.high}, to be computed in 32 bits"
        )


def check_assumption(editor: Editor, checklist: Checklist, assumption: Assumption) -> None:
    low = int(assumption.interval.low)
    high = int(assumption.interval.high)
    if has_one_element(assumption.tensor):
        element = checklist.first_element(editor, assumption.tensor)
        checklist.add(Holds(between(low, element, high), str(assumption)))
    else:
        source = checklist.source(editor, assumption.tensor)
        checklist.add(Indexes(source, length=high + 1, may_be_negative=low < 0, requirement=str(assumption)))


def mark_wide_integers(
    program: ExportedProgram, checked: Mapping[int, Interval], may_be_delegated: Callable[[Node], bool]
) -> list[Assumption]:
    """Marks the calls of a functional program that need 64 bits, and returns what the others assume.

    `checked` maps the position of each input whose interval is already checked to that interval.
    """
    nodes = list(program.graph.nodes)
    if not any(x.dtype == torch.int64 for node in nodes for x in programs.tensors_of(node)):
        return []
    return _Analysis(program, checked, may_be_delegated).run()


class _Analysis:
    """One run of the analysis that this module describes."""

    def __init__(
        self,
        program: ExportedProgram,
        checked: Mapping[int, Interval],
        may_be_delegated: Callable[[Node], bool],
    ) -> None:
        self._may_be_delegated = may_be_delegated
        self._program = program
        self._constants = programs.constants(program)
        self._inputs = programs.user_inputs(program)
        self._updates = updates(program)
        self._intervals = Intervals(self._constants, domain_of(program))
        self._order = {node: number for number, node in enumerate(program.graph.nodes)}
        # The unknowns, each with the interval that is assumed for it.
        self._assumed: dict[Node, Interval] = {}
        self._checked = {self._inputs[position]: interval for position, interval in checked.items()}

    def run(self) -> list[Assumption]:
        for node in self._program.graph.nodes:
            if node in self._checked:
                self._intervals.assume(node, self._checked[node])
            elif self._is_unknown(node):
                self._assume(node, self._first_guess(node))
            elif is_integer(node.meta.get("val")):
                self._intervals(node)
        for state in [node for node in self._updates if node in self._assumed]:
            self._settle_state(state)
        while overflowing := [node for node in self._assumed if self._overflows(node)]:
            for node in overflowing:
                self._assume_nothing(node)
        for node in self._program.graph.nodes:
            if node.op == "call_function" and self._may_exceed_32_bits(node):
                mark(node, _NEEDS_64_BITS, "its int64 values may not fit 32 bits")
        assumptions = [self._widest_assumption(node) for node in list(self._assumed)]
        return [assumption for assumption in assumptions if assumption]

    def _is_unknown(self, node: Node) -> bool:
        if getattr(node.meta.get("val"), "dtype", None) not in (torch.int64, torch.int32):
            return False
        if node.op == "placeholder":
            # The standard flow hides the values of weights. The backend refuses a weight that does not fit.
            return node not in self._constants or is_fake(self._constants[node])
        if not (is_cast(node) and first_input(node).meta["val"].is_floating_point()):
            return False
        if is_in_branch(node):
            # An assumption would be checked even where the branch does not run.
            return False
        return math.isinf(self._intervals(first_input(node)).magnitude)

    def _first_guess(self, node: Node) -> Interval:
        example = self._example(node)
        if example <= _MASK and node in self._inputs and _is_used_as_mask(node):
            return _MASK
        if node.op == "placeholder" and all(map(_is_returned_copy, node.users)):
            return dtype_range(node)
        return _enclosing(example | _DEFAULT_RANGE) & dtype_range(node)

    def _example(self, node: Node) -> Interval:
        """Returns the interval of an unknown's elements for the example inputs."""
        value: Any
        if node.op != "placeholder":
            value = self._computed_examples.get(node)
        elif node in self._inputs:
            value = self._example_inputs[self._inputs.index(node)] if self._example_inputs else None
        else:
            value = programs.weights(self._program)[node]
        if not isinstance(value, torch.Tensor) or is_fake(value):
            return _MASK
        if node not in self._data_dependent:
            # An infinity is cast to the least int64, as when a model takes the logarithm of a distance of 0.
            value = value[value != torch.iinfo(torch.int64).min]
        return Interval.of_tensor(value)

    @cached_property
    def _example_inputs(self) -> list[Any] | None:
        return programs.example_leaves(self._program)

    @cached_property
    def _computed_examples(self) -> dict[Node, torch.Tensor]:
        """Runs the example, and returns the result of each cast to integers."""
        casts: dict[Node, torch.Tensor] = {}

        def watch(node: Node, value: Any) -> Any:
            if is_cast(node) and is_integer(value):
                casts[node] = value
            return value

        # A custom operator may have a kernel in the runtime only.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            if self._example_inputs is not None:
                evaluate(self._program, self._example_inputs, watch)
        return casts

    @cached_property
    def _data_dependent(self) -> set[Node]:
        """Returns the nodes that depend on the elements of inputs or of state, and not on sizes alone."""
        dependent = {*self._inputs, *self._updates}
        for node in self._program.graph.nodes:
            if aten_op(node) is not aten.sym_size.int and not dependent.isdisjoint(node.all_input_nodes):
                dependent.add(node)
        return dependent

    def _assume(self, node: Node, interval: Interval) -> None:
        self._assumed[node] = interval
        dependents = [user for user in self._dependents(node) if is_integer(user.meta["val"])]
        self._intervals.assume(node, interval, dependents)

    def _assume_nothing(self, node: Node) -> None:
        self._assume(node, dtype_range(node))
        del self._assumed[node]

    def _dependents(self, node: Node) -> list[Node]:
        """Lists the calls that use a node, directly or through integers, in the graph's order."""
        reached = set(node.users)
        pending = list(reached)
        while pending:
            current = pending.pop()
            if any(map(is_integer, programs.tensors_of(current))):
                pending += current.users.keys() - reached
                reached.update(current.users)
        calls = (user for user in reached if user.op == "call_function" and programs.tensors_of(user))
        return sorted(calls, key=self._order.__getitem__)

    def _overflows(self, node: Node) -> bool:
        """Says whether an unknown's assumed interval is too wide to check, or for an unmarked call."""
        if node.meta["val"].dtype == torch.int64 and not self._assumed[node] <= _CHECKABLE:
            return True
        return any(
            self._may_exceed_32_bits(call) for call in self._dependents(node) if not needs_64_bits(call)
        )

    def _may_exceed_32_bits(self, call: Node) -> bool:
        if aten_op(call) is aten.sym_size.int:
            return False
        results = [user for user in call.users if is_getitem(user)] or [call]
        tensors = [node for node in (*call.all_input_nodes, *results) if _is_int64(node)]
        if not tensors:
            return False
        return not all(self._intervals(value) <= _INT32 for value in (*tensors, *_integer_operands(call)))

    def _settle_state(self, state: Node) -> None:
        """Widens a state's interval to hold what one call may store, and drops it if it then grows fast."""
        held = self._assumed[state] | self._intervals(self._updates[state])
        self._assume(state, _enclosing(held))
        growth = _SLOW_GROWTH if self._example(state).magnitude < _LARGEST_START else 0
        if not self._intervals(self._updates[state]) <= self._assumed[state] + Interval(-growth, growth):
            self._assume_nothing(state)

    def _widest_assumption(self, node: Node) -> Assumption | None:
        """Returns the widest assumption that keeps every unmarked call in 32 bits, if one is needed."""
        calls = [call for call in (node, *self._dependents(node)) if call.op == "call_function"]
        is_downcast = any(not needs_64_bits(call) and self._may_be_delegated(call) for call in calls)
        if not is_downcast or node not in self._data_dependent:
            return None
        widest = dtype_range(node)
        for interval in _candidate_intervals(widest, self._assumed[node]):
            self._assume(node, interval)
            if not self._overflows(node):
                break
        if interval == widest:
            return None
        if node in self._updates:
            name = programs.input_specs(self._program)[node].target
            return Assumption(self._updates[node], interval, f"each element of {name}")
        if node in self._inputs:
            return Assumption(node, interval, f"each element of {node.name}")
        line = file_and_line(source_line(node))
        where = f" at {line}" if line else ""
        return Assumption(node, interval, f"each integer that is made of a float{where}")


def _candidate_intervals(widest: Interval, narrowest: Interval) -> list[Interval]:
    """Lists `widest`, then the checkable intervals that halve in turn, and last `narrowest`."""
    candidates = [widest]
    for bits in range(31, 0, -1):
        length = min(2**bits, LONGEST_AXIS)
        interval = Interval(0 if narrowest == _MASK else -length, length - 1)
        if narrowest <= interval <= widest:
            candidates.append(interval)
    return [*candidates, narrowest]


def _enclosing(interval: Interval) -> Interval:
    """Returns the least interval around this one that a check of indices can enforce."""
    length = max(-interval.low, interval.high + 1)
    return Interval(-length, length - 1)


def _is_returned_copy(call: Node) -> bool:
    """Says whether a call only clones a tensor for an output. A GPU would only lose its high bits."""
    return aten_op(call) is aten.clone.default and all(user.op == "output" for user in call.users)


def _is_int64(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.int64


def _integer_operands(call: Node) -> list[int]:
    """Lists a call's integer arguments that are values, as opposed to positions such as a slice's end."""
    op = aten_op(call)
    if not hasattr(op, "overloadpacket"):
        return []
    args = arguments(call)
    names = [
        parameter.name
        for parameter in schema_of(op).arguments
        if "Tensor" in str(parameter.type) or "number" in str(parameter.type)
    ]
    return [args[name] for name in names if isinstance(args.get(name), int)]


def _is_used_as_mask(node: Node) -> bool:
    """Says whether a model treats an input as a mask: it compares it, or casts it to bools or floats."""
    for user in node.users:
        if family(user) in _COMPARISONS or (is_cast(user) and not is_integer(user.meta["val"])):
            return True
        if (is_cast(user) or rearranges(user)) and first_input(user) is node and _is_used_as_mask(user):
            return True
    return False
