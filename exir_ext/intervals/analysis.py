"""Computes the interval of each node of a graph, on demand."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.domain import Domain
from ptekit.exir_ext.graph.operators import first_input, is_getitem, result_index
from ptekit.exir_ext.intervals.interval import ANYTHING, Interval, is_integer
from ptekit.exir_ext.intervals.rules import interval_of_result
from ptekit.exir_ext.torch_internals import bound_sympy, environment_of, is_fake

# Floats are followed only far enough back to bound an integer, and not through a whole network.
_MAX_DEPTH = 24
# A float constant with more elements than this is not read, and is taken to hold anything.
_MOST_FLOATS_READ = 1 << 20


class Intervals:
    """The intervals of one graph's nodes, computed when they are asked for and then cached.

    Ask for the integer nodes in the graph's order, since a chain of calls is followed only so far back.
    """

    def __init__(self, constants: Mapping[Node, torch.Tensor], domain: Domain) -> None:
        self._constants = constants
        self._domain = domain
        self._known: dict[Node, Interval] = {}
        self._assumed: set[Node] = set()
        self._depth = 0

    def __call__(self, operand: Any) -> Interval:
        """Returns the interval of a node or of a number."""
        if not isinstance(operand, Node):
            return ANYTHING if isinstance(operand, complex) else Interval.around([operand])
        if operand not in self._known:
            widest = dtype_range(operand)
            if self._depth > _MAX_DEPTH:
                return widest
            self._depth += 1
            interval = self._compute(operand)
            self._depth -= 1
            # An integer that overflows its dtype wraps around.
            self._known[operand] = interval if interval <= widest else widest
        return self._known[operand]

    def assume(self, node: Node, interval: Interval, dependents: Iterable[Node] = ()) -> None:
        """Takes a node's interval as given, and computes those of `dependents` again, in their order."""
        self._known[node] = interval
        self._assumed.add(node)
        stale = [dependent for dependent in dependents if dependent not in self._assumed]
        for dependent in stale:
            self._known.pop(dependent, None)
        for dependent in stale:
            self(dependent)

    def _compute(self, node: Node) -> Interval:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return self.of_size(value)
        if isinstance(value, int | float):
            return Interval.around([value])
        if isinstance(value, torch.Tensor) and value.dtype == torch.bool:
            return ANYTHING
        if (constant := self._constants.get(node)) is not None:
            is_cheap = is_integer(constant) or constant.numel() <= _MOST_FLOATS_READ
            is_readable = not (is_fake(constant) or constant.is_complex())
            return Interval.of_tensor(constant) if is_cheap and is_readable else ANYTHING
        if is_getitem(node):
            return interval_of_result(first_input(node), result_index(node), self)
        return interval_of_result(node, 0, self)

    def of_size(self, size: int | torch.SymInt) -> Interval:
        if isinstance(size, int):
            return Interval(size, size)
        formula = size.node.expr
        if formula.free_symbols <= self._domain.spans.keys():
            limits = self._domain.bounds(formula)
        else:
            limits = bound_sympy(formula, environment_of(size).var_to_range)
        return Interval(*(int(end) if end.is_Integer else float(end) for end in (limits.lower, limits.upper)))


def dtype_range(node: Node) -> Interval:
    """Returns the interval of all the values that a node's dtype can hold."""
    value = node.meta.get("val")
    return Interval.of_dtype(value.dtype) if isinstance(value, torch.Tensor) else ANYTHING
