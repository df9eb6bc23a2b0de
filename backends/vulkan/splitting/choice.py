"""Chooses among a kernel's cuts, by trying each on shapes alone and counting the elements that it moves."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ptekit.backends.vulkan.ir import Joined, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import Kernel
from ptekit.backends.vulkan.kernels.kernel import Arguments
from ptekit.backends.vulkan.kernels.movement import needs_to_concatenate
from ptekit.backends.vulkan.splitting import arithmetic, movement, windows  # noqa: F401
from ptekit.backends.vulkan.splitting.cut import CUTS, Cut
from ptekit.backends.vulkan.splitting.pieces import resized
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.sizes import Dynamic, bound
from ptekit.exir_ext.verdict import Refusal

_MOST_PIECES = 4096
# A copy reads and writes each element.
_COPY_COST = 2
# A piece of a dynamic axis has to be gathered, and is computed even for a short input.
_DYNAMIC_COPY_COST = 16
# Excesses are sums of logarithms, so two that differ by less than this count as equal.
_EXCESS_TOLERANCE = 1e-12


class Split(NamedTuple):
    """One way to make a call: a cut with the edges of its pieces, or no cut to leave the call whole."""

    # The cost is in elements moved.
    cost: float
    cut: Cut | None = None
    edges: tuple[int, ...] = ()


@dataclass(frozen=True)
class CutChooser:
    """Compares the ways to split calls of one kernel, with results of one dtype."""

    kernel: Kernel
    dtype: torch.dtype
    target: Target

    def best_split(self, args: Arguments) -> Split | None:
        """Returns the cheapest split, or None if the call does not fit and no cut brings it closer."""
        excess, moved = self._measure(args)
        in_pieces = [x for x in _operands(args.values()) if isinstance(x, Joined)]
        splits = []
        if not excess:
            splits.append(Split(moved + _COPY_COST * sum(map(_elements, in_pieces))))
        if self.kernel.name in CUTS and (excess or in_pieces):
            for cut in CUTS[self.kernel.name](shape=self.kernel.infer(args)[0], **args):
                with suppress(Refusal):
                    splits += self._splits(args, cut, excess)
        return min(splits, key=lambda split: split.cost, default=None)

    def excess(self, args: Arguments) -> float:
        """Returns how far a call is from fitting the target in its best layout, or 0 if it fits."""
        excess, _ = self._measure(args)
        return excess

    def _measure(self, args: Arguments) -> tuple[float, int]:
        """Returns a call's excess, and the elements that it moves plus the cost of its dispatch."""
        results = [Tensor(shape, dtype=self.dtype) for shape in self.kernel.infer(args)]
        in_pieces = [(parameter, x) for parameter, x in self.kernel.operands(args) if isinstance(x, Joined)]
        excesses = []
        for option in self.kernel.supported_layouts(args, results, self.target):
            needs = self.kernel.all_needs(args, results, option, self.target)
            needs += [
                needs_to_concatenate(x, parameter.layouts(option.read)[0]) for parameter, x in in_pieces
            ]
            excesses.append(sum(map(self.target.excess, needs)))
        moved = sum(map(_elements, (*_operands(args.values()), *results)))
        return min(excesses, default=math.inf), moved + self.target.dispatch_cost

    def _splits(self, args: Arguments, cut: Cut, excess: float) -> Iterator[Split]:
        """Yields the splits at the edges that operands have already, and one into equal pieces."""
        for edges in dict.fromkeys(_existing_edges(args, cut)):
            yield self._split_at(args, cut, edges)
        if excess and (even_edges := self._even_edges(args, cut, excess)):
            yield self._split_at(args, cut, even_edges)

    def _even_edges(self, args: Arguments, cut: Cut, excess: float) -> tuple[int, ...] | None:
        """Returns the edges of the fewest equal pieces that lower the excess as far as this cut can."""
        size = bound(cut.size)
        steps = _divide_up(size, cut.step)
        counts = range(2, min(steps, _MOST_PIECES) + 1)
        if not counts:
            return None

        def excess_with(count: int) -> float:
            # This measures the second of the longest pieces, which has neighbours on both sides.
            length = _divide_up(steps, count) * cut.step
            start = min(length, (size - length) // cut.step * cut.step)
            return self.excess(cut.arguments(args, _fake_piece, start, start + length))

        least_excess = excess_with(counts[-1]) + _EXCESS_TOLERANCE
        if least_excess >= excess:
            return None
        count = counts[bisect_left(counts, True, key=lambda count: excess_with(count) <= least_excess)]
        edges = tuple(min(_divide_up(steps * index, count) * cut.step, size) for index in range(count + 1))

        # With its margins, a piece may be no smaller than the whole, and would be cut for ever.
        pieces = (cut.arguments(args, _fake_piece, start, stop) for start, stop in pairwise(edges))
        distinct = {tuple(x.bounds for x in _operands(piece.values())): piece for piece in pieces}
        return edges if all(self.excess(piece) < excess for piece in distinct.values()) else None

    def _split_at(self, args: Arguments, cut: Cut, edges: tuple[int, ...]) -> Split:
        # The last piece may be so small that the kernel refuses it.
        self.kernel.infer(cut.arguments(args, _fake_piece, edges[-2], edges[-1]))
        excess, moved = self._measure(cut.arguments(args, _fake_piece, edges[0], edges[1]))
        factor = 1
        if excess:
            # Each piece has to be cut again.
            factor += _COPY_COST
        if cut.axis is None:
            # The pieces' results have to be combined.
            factor += _COPY_COST
        return Split((len(edges) - 1) * moved * factor + _cost_of_copies(args, cut, edges), cut, edges)


def _cost_of_copies(args: Arguments, cut: Cut, edges: tuple[int, ...]) -> int:
    """Returns the cost of cutting the operands at new edges, and of joining those that are not cut."""
    cost = 0
    for name, arg in args.items():
        for x in _operands([arg]):
            if name not in cut.operands:
                if isinstance(x, Joined):
                    cost += _elements(x) * _COPY_COST
            elif isinstance(x, Tensor) and _edges_of_operand(x, cut, name) != edges:
                axis = cut.operands[name]
                has_pieces_along_axis = isinstance(x, Joined) and x.axis == axis
                is_gathered = isinstance(x.shape[axis], Dynamic) and not has_pieces_along_axis
                cost += _elements(x) * (_DYNAMIC_COPY_COST if is_gathered else _COPY_COST)
    return cost


def _existing_edges(args: Arguments, cut: Cut) -> Iterator[tuple[int, ...]]:
    for name in cut.operands:
        for x in _operands([args[name]]):
            edges = _edges_of_operand(x, cut, name)
            if len(edges) > 2 and edges[-1] == bound(cut.size):
                yield edges


def _edges_of_operand(x: Operand, cut: Cut, name: str) -> tuple[int, ...]:
    """Returns the edges at which each piece of the call would get one of the operand's parts as it is."""
    if not isinstance(x, Joined) or x.axis != cut.operands[name] or cut.reach:
        return ()
    edges = [edge / cut.ratio(name) for edge in x.edges]
    if any(edge % cut.step for edge in edges[:-1]):
        return ()
    return tuple(map(int, edges))


def _fake_piece(x: Operand, axis: int, start: int, stop: int, _fill: float | None) -> Operand:
    """Returns an operand with the type and shape that `Cutter.cut` would give, without making a call."""
    shape: Any = resized(x.shape, axis, stop - start)
    if isinstance(x, Weight):
        return Weight(shape, x.dtype)
    if isinstance(x, Joined) and (x.axis != axis or any(start < edge < stop for edge in x.edges)):
        return Joined(shape, dtype=x.dtype)
    return Tensor(shape, dtype=x.dtype)


def _operands(args: Iterable[Any]) -> Iterator[Operand]:
    for arg in args:
        for item in arg if isinstance(arg, list) else (arg,):
            if isinstance(item, Operand):
                yield item


def _elements(x: Operand) -> int:
    return math.prod(x.bounds)


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
