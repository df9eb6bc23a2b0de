"""Chooses among a kernel's cuts, by trying each on shapes alone and counting the elements moved."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ptekit.backends.vulkan.ir import Joined, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import Kernel
from ptekit.backends.vulkan.kernels.kernel import Arguments
from ptekit.backends.vulkan.kernels.movement import to_join
from ptekit.backends.vulkan.splitting import arithmetic, movement, windows  # noqa: F401
from ptekit.backends.vulkan.splitting.cut import CUTS, Cut
from ptekit.backends.vulkan.splitting.pieces import resized
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.sizes import Dynamic, bound
from ptekit.exir_ext.verdict import Refusal

_MOST_PIECES = 4096
# A copy reads and writes. A piece of a dynamic axis is gathered, and is computed even for a short input.
_COPY, _DYNAMIC_COPY = 2, 16


class Plan(NamedTuple):
    cost: float
    # None leaves the call whole.
    cut: Cut | None = None
    edges: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sizing:
    """Of calls of one kernel."""

    kernel: Kernel
    dtype: torch.dtype
    target: Target

    def best_plan(self, args: Arguments) -> Plan | None:
        """None if the call does not fit, and no cut brings it closer."""
        excess, moved = self.measure(args)
        operands = list(_tensors(args))
        in_parts = [x for x in operands if isinstance(x, Joined)]
        plans = [] if excess else [Plan(moved + _COPY * sum(map(_elements, in_parts)))]
        if self.kernel.name in CUTS and (excess or in_parts):
            for cut in CUTS[self.kernel.name](shape=self.kernel.infer(args)[0], **args):
                with suppress(Refusal):
                    plans += self._plans(args, cut, excess)
        return min(plans, key=lambda plan: plan.cost, default=None)

    def measure(self, args: Arguments) -> tuple[float, int]:
        """How far a call is from fitting, and the elements that it moves."""
        kernel, target = self.kernel, self.target
        results = [Tensor(shape, dtype=self.dtype) for shape in kernel.infer(args)]
        in_parts = [(parameter, x) for parameter, x in kernel.operands(args) if isinstance(x, Joined)]
        excesses = []
        for option in kernel.takes(args, results, target):
            needs = kernel.all_needs(args, results, option, target)
            needs += [to_join(x, parameter.layouts(option.read)[0]) for parameter, x in in_parts]
            excesses.append(sum(map(target.excess, needs)))
        moved = sum(map(_elements, (*_tensors(args), *results)))
        return min(excesses, default=math.inf), moved + target.dispatch_cost

    def _plans(self, args: Arguments, cut: Cut, excess: float) -> Iterator[Plan]:
        """Where an operand is in parts already, and into as few equal pieces as do all that it can."""
        for edges in dict.fromkeys(_existing_edges(args, cut)):
            yield self._priced(args, cut, edges)
        units = -(-bound(cut.size) // cut.step)
        counts = range(2, min(units, _MOST_PIECES) + 1)

        def edges_of(count: int) -> tuple[int, ...]:
            return tuple(min(-(-units * at // count) * cut.step, bound(cut.size)) for at in range(count + 1))

        def excess_of(count: int) -> float:
            # The second of the longest pieces has neighbours on both sides.
            length = -(-units // count) * cut.step
            start = min(length, (bound(cut.size) - length) // cut.step * cut.step)
            return self.measure(cut.arguments(args, _outline, start, start + length))[0]

        if excess and counts and (least := excess_of(counts[-1]) + 1e-12) < excess:
            index = bisect_left(counts, True, key=lambda count: excess_of(count) <= least)
            edges = edges_of(counts[index])
            # With its margins, a piece may be no smaller than the whole, and would be cut for ever.
            pieces = (cut.arguments(args, _outline, *ends) for ends in pairwise(edges))
            distinct = {tuple(x.bounds for x in _tensors(each)): each for each in pieces}
            if all(self.measure(each)[0] < excess for each in distinct.values()):
                yield self._priced(args, cut, edges)

    def _priced(self, args: Arguments, cut: Cut, edges: tuple[int, ...]) -> Plan:
        # The last piece may be so small that the kernel treats it differently.
        self.kernel.infer(cut.arguments(args, _outline, *edges[-2:]))
        excess, moved = self.measure(cut.arguments(args, _outline, *edges[:2]))
        cost = (len(edges) - 1) * moved * (1 + _COPY * bool(excess) + _COPY * (cut.axis is None))
        for name, axis in cut.operands.items():
            for x in _tensors({name: args[name]}):
                if isinstance(x, Tensor) and _edges_in_range(x, cut, name) != edges:
                    is_gathered = isinstance(x.shape[axis], Dynamic) and not (
                        isinstance(x, Joined) and x.axis == axis
                    )
                    cost += _elements(x) * (_DYNAMIC_COPY if is_gathered else _COPY)
        uncut = _tensors({name: arg for name, arg in args.items() if name not in cut.operands})
        return Plan(cost + _COPY * sum(_elements(x) for x in uncut if isinstance(x, Joined)), cut, edges)


def _existing_edges(args: Arguments, cut: Cut) -> Iterator[tuple[int, ...]]:
    for name in cut.operands:
        for x in _tensors({name: args[name]}):
            if len(edges := _edges_in_range(x, cut, name)) > 2 and edges[-1] == bound(cut.size):
                yield edges


def _edges_in_range(x: Operand, cut: Cut, name: str) -> tuple[int, ...]:
    """Those that would give each piece one of the operand's parts as it is."""
    if not isinstance(x, Joined) or x.axis != cut.operands[name] or cut.reach:
        return ()
    edges = [edge / cut.ratio(name) for edge in x.edges]
    return () if any(edge % cut.step for edge in edges[:-1]) else tuple(map(int, edges))


def _outline(x: Operand, axis: int, start: int, stop: int, _: float | None) -> Operand:
    """What `Cutter.cut` would give, with nothing in it."""
    shape: Any = resized(x.shape, axis, stop - start)
    if isinstance(x, Weight):
        return Weight(shape, x.dtype)
    is_one_part = not isinstance(x, Joined) or (
        x.axis == axis and not any(start < at < stop for at in x.edges)
    )
    return (Tensor if is_one_part else Joined)(shape, dtype=x.dtype)


def _tensors(args: Arguments) -> Iterator[Operand]:
    items = (item for arg in args.values() for item in (arg if isinstance(arg, list) else [arg]))
    return (item for item in items if isinstance(item, Operand))


def _elements(x: Operand) -> int:
    return math.prod(x.bounds)
