"""Decides which int64 calls a backend may compute in 32 bits, and checks what that assumes.

Intervals are followed from what is known: constants, sizes, and inputs that are checked as indices. Of any
other integer input, of state, and of floats made integers, nothing is known. Each of those is assumed to lie
in a range that has its example and much room. A call that could then leave 32 bits stays on the CPU, with
all that follows from the same unknown. For the rest, the range is widened as far as it can be, and checked.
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
from ptekit.exir_ext.checks.checklist import Checklist, is_single
from ptekit.exir_ext.checks.kinds import Holds, Indexes
from ptekit.exir_ext.checks.terms import between
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import domain_of
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, family, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import file_and_line, mark, marked, source_line
from ptekit.exir_ext.graph.state import updates
from ptekit.exir_ext.intervals.analysis import Intervals, whole_range
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.intervals.rules import is_cast, rearranges
from ptekit.exir_ext.torch_internals import is_fake, schema_of

_INT32 = Interval.of_dtype(torch.int32)
# What a check of indices can tell apart from the rest.
_CHECKABLE = Interval(-LONGEST_AXIS, LONGEST_AXIS - 1)
# Beyond the largest vocabulary, context or image.
_USUAL = Interval(-(2**20), 2**20 - 1)
_MASK = Interval(0, 1)
# State that starts below the first, and grows by at most the second in a call, as a count of tokens does,
# stays in 32 bits for a quarter of a million calls.
_LARGEST_START, _SLOW_GROWTH = 2**30, 2**12
_WIDE = "ptekit_needs_64_bits"
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_not"}


def needs_64_bits(node: Node) -> str | None:
    """Says why a call, or the one that it is a piece of, may not be computed in 32 bits."""
    return marked(node, _WIDE)


@dataclass(frozen=True)
class Assumption:
    """The backend's results are exact only while a tensor's elements lie in this interval."""

    # An input, a cast of floats, or the next value of state.
    tensor: Node
    interval: Interval
    subject: str

    def __str__(self) -> str:
        return (
            f"{self.subject} is from {self.interval.low} to {self.interval.high}, to be computed in 32 bits"
        )


def check_assumption(editor: Editor, checklist: Checklist, assumption: Assumption) -> None:
    low, high = int(assumption.interval.low), int(assumption.interval.high)
    if is_single(assumption.tensor):
        checklist.add(
            Holds(between(low, checklist.first_element(editor, assumption.tensor), high), str(assumption))
        )
    else:
        checklist.add(
            Indexes(checklist.source(editor, assumption.tensor), high + 1, low < 0, str(assumption))
        )


def mark_wide_integers(
    program: ExportedProgram, checked: Mapping[int, Interval], may_be_delegated: Callable[[Node], bool]
) -> list[Assumption]:
    """Marks the calls of a functional program that need 64 bits, and returns what the others assume.

    `checked` has, by position, the inputs whose intervals are certain.
    """
    nodes = list(program.graph.nodes)
    if not any(x.dtype == torch.int64 for node in nodes for x in programs.tensors_of(node)):
        return []
    return _Analysis(program, checked, may_be_delegated).run()


class _Analysis:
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
        # The nodes of which nothing is known, each with the interval that is assumed.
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
        for state in [each for each in self._updates if each in self._assumed]:
            self._settle_state(state)
        while doubtful := [node for node in self._assumed if self._overflows(node)]:
            for node in doubtful:
                self._assume_nothing(node)
        for node in self._program.graph.nodes:
            if node.op == "call_function" and self._is_wide(node):
                mark(node, _WIDE, "its int64 values may not fit 32 bits")
        return [assumption for node in list(self._assumed) if (assumption := self._widened(node))]

    def _is_unknown(self, node: Node) -> bool:
        if getattr(node.meta.get("val"), "dtype", None) not in (torch.int64, torch.int32):
            return False
        if node.op == "placeholder":
            # The standard flow hides the values of weights. The backend refuses one that does not fit.
            return node not in self._constants or is_fake(self._constants[node])
        if not (is_cast(node) and first_input(node).meta["val"].is_floating_point()):
            return False
        return math.isinf(self._intervals(first_input(node)).magnitude)

    def _first_guess(self, node: Node) -> Interval:
        example = self._example(node)
        if example <= _MASK and node in self._inputs and _is_tested_for_truth(node):
            return _MASK
        if node.op == "placeholder" and all(map(_is_returned_copy, node.users)):
            return whole_range(node)
        return _enclosing(example | _USUAL) & whole_range(node)

    def _example(self, node: Node) -> Interval:
        value: Any
        if node.op != "placeholder":
            value = self._computed_examples.get(node)
        elif node in self._inputs:
            value = self._example_inputs and self._example_inputs[self._inputs.index(node)]
        else:
            value = programs.weights(self._program)[node]
        if not isinstance(value, torch.Tensor) or is_fake(value):
            return _MASK
        if node not in self._from_values:
            # That is what an infinity becomes, where a model takes the logarithm of every distance.
            value = value[value != torch.iinfo(torch.int64).min]
        return Interval.of_tensor(value)

    @cached_property
    def _example_inputs(self) -> list[Any] | None:
        return programs.example_leaves(self._program)

    @cached_property
    def _computed_examples(self) -> dict[Node, torch.Tensor]:
        """Runs the example, which is needed only where floats become integers."""
        casts: dict[Node, torch.Tensor] = {}

        def watch(node: Node, value: Any) -> Any:
            if is_cast(node) and is_integer(value):
                casts[node] = value
            return value

        # An operator may run in the runtime alone.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            if self._example_inputs is not None:
                evaluate(self._program, self._example_inputs, watch)
        return casts

    @cached_property
    def _from_values(self) -> set[Node]:
        """The nodes that depend on the elements of inputs or of state, and not on sizes alone."""
        found = {*self._inputs, *self._updates}
        for node in self._program.graph.nodes:
            if aten_op(node) is not aten.sym_size.int and not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def _assume(self, node: Node, interval: Interval) -> None:
        self._assumed[node] = interval
        dependents = [each for each in self._dependents(node) if is_integer(each.meta["val"])]
        self._intervals.assume(node, interval, dependents)

    def _assume_nothing(self, node: Node) -> None:
        self._assume(node, whole_range(node))
        del self._assumed[node]

    def _dependents(self, node: Node) -> list[Node]:
        """Lists the calls that read a node, directly or through integers, in the graph's order."""
        found = set(node.users)
        pending = list(found)
        while pending:
            if any(map(is_integer, programs.tensors_of(current := pending.pop()))):
                pending += current.users.keys() - found
                found.update(current.users)
        calls = (each for each in found if each.op == "call_function" and programs.tensors_of(each))
        return sorted(calls, key=self._order.__getitem__)

    def _overflows(self, node: Node) -> bool:
        if node.meta["val"].dtype == torch.int64 and not self._assumed[node] <= _CHECKABLE:
            return True
        return any(self._is_wide(each) for each in self._dependents(node) if not needs_64_bits(each))

    def _is_wide(self, call: Node) -> bool:
        if aten_op(call) is aten.sym_size.int:
            return False
        results = [user for user in call.users if is_getitem(user)] or [call]
        tensors = [each for each in (*call.all_input_nodes, *results) if _is_int64(each)]
        return bool(tensors) and not all(
            self._intervals(each) <= _INT32 for each in (*tensors, *_numbers(call))
        )

    def _settle_state(self, state: Node) -> None:
        """Lets the state take in what a call may store, and then sees how fast it goes on growing."""
        held = self._assumed[state] | self._intervals(self._updates[state])
        self._assume(state, _enclosing(held))
        growth = _SLOW_GROWTH if self._example(state).magnitude < _LARGEST_START else 0
        if not self._intervals(self._updates[state]) <= self._assumed[state] + Interval(-growth, growth):
            self._assume_nothing(state)

    def _widened(self, node: Node) -> Assumption | None:
        """Returns the widest assumption that keeps every unmarked call in 32 bits, if one is needed."""
        calls = [each for each in (node, *self._dependents(node)) if each.op == "call_function"]
        is_narrowed = any(not needs_64_bits(each) and self._may_be_delegated(each) for each in calls)
        if not is_narrowed or node not in self._from_values:
            return None
        first = self._assumed[node]
        whole = whole_range(node)
        lengths = (min(2**bits, LONGEST_AXIS) for bits in range(31, 0, -1))
        ranges = (Interval(0 if first == _MASK else -length, length - 1) for length in lengths)
        for interval in (whole, *(each for each in ranges if first <= each and each <= whole), first):
            self._assume(node, interval)
            if not self._overflows(node):
                break
        if interval == whole:
            return None
        if node in self._updates:
            name = programs.input_specs(self._program)[node].target
            return Assumption(self._updates[node], interval, f"each element of {name}")
        if node in self._inputs:
            return Assumption(node, interval, f"each element of {node.name}")
        line = file_and_line(source_line(node))
        return Assumption(node, interval, f"each integer that is made of a float{line and f' at {line}'}")


def _enclosing(interval: Interval) -> Interval:
    """Gives the least interval around this one that a check of indices can have."""
    length = max(-interval.low, interval.high + 1)
    return Interval(-length, length - 1)


def _is_returned_copy(call: Node) -> bool:
    """A GPU would add nothing to such a call but the loss of its high bits."""
    return aten_op(call) is aten.clone.default and all(user.op == "output" for user in call.users)


def _is_int64(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.int64


def _numbers(call: Node) -> list[int]:
    """Lists the integer arguments that are values. A slice's open end is large too, but is a position."""
    if not hasattr(op := aten_op(call), "overloadpacket"):
        return []
    args = arguments(call)
    operands = (
        each for each in schema_of(op).arguments if "Tensor" in str(each.type) or "number" in str(each.type)
    )
    return [args[each.name] for each in operands if isinstance(args.get(each.name), int)]


def _is_tested_for_truth(node: Node) -> bool:
    """Says whether a model treats an input as a mask: it compares it, or makes it bools or floats."""
    for user in node.users:
        if family(user) in _COMPARISONS or (is_cast(user) and not is_integer(user.meta["val"])):
            return True
        if (is_cast(user) or rearranges(user)) and first_input(user) is node and _is_tested_for_truth(user):
            return True
    return False
