"""One way of dividing a call into pieces, and the table of each kernel's ways."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.kernel import Arguments
from ptekit.backends.vulkan.splitting.pieces import Cutter, joined
from ptekit.exir_ext.graph.sizes import Size

# Pieces of channels or of columns start at multiples of this, so that they consist of whole texels.
TEXEL = 4
# A function with the signature of `Cutter.cut`.
TakePiece = Callable[[Operand, int, int, int, float | None], Operand]


def add_all(graph: Cutter, terms: Sequence[Operand]) -> Operand:
    return reduce(lambda left, right: graph.call("aten.add.Tensor", left, right, 1), terms)


def _add_pieces(graph: Cutter, pieces: Sequence[Operand], _edges: Sequence[int]) -> Operand:
    return add_all(graph, pieces)


@dataclass(frozen=True)
class Cut:
    """A way to split a call: the range from 0 to `size` is divided, and each interval gets its own call."""

    size: Size
    # The parameters that are cut, each with its axis.
    operands: Mapping[str, int]
    # The axis of the result along which the pieces lie, or None if `combine` makes the result of them.
    axis: int | None
    # Intervals start at multiples of this.
    step: int = 1
    # How many indices of an operand correspond to one index of the range. The default is one.
    ratios: Mapping[str, Fraction] | None = None
    # If given, this maps an interval's start and stop to those in the operands, in place of `ratios`.
    reach: Callable[[int, int], tuple[int, int]] | None = None
    # If a piece computes more than its interval, this returns where the interval starts in its result.
    surplus: Callable[[int, int], int] | None = None
    # The value that an operand's piece must hold past the end of a dynamic axis, if that matters.
    fill: float | None = None
    # This returns the other arguments that differ for an interval.
    settings: Callable[[int, int], Arguments] = lambda *_: {}
    # This computes the result from the pieces' results and the intervals' edges.
    combine: Callable[[Cutter, Sequence[Operand], Sequence[int]], Operand] = _add_pieces

    def ratio(self, name: str) -> Fraction:
        return (self.ratios or {}).get(name, Fraction(1))

    def arguments(self, args: Arguments, take: TakePiece, start: int, stop: int) -> dict[str, Any]:
        """Returns the arguments of the call for one interval."""

        def piece(name: str, arg: Any) -> Any:
            if name not in self.operands or arg is None:
                return arg
            if isinstance(arg, list):
                return [piece(name, item) for item in arg]
            ratio = self.ratio(name)
            first, end = self.reach(start, stop) if self.reach else (int(start * ratio), int(stop * ratio))
            return take(arg, self.operands[name], first, end, self.fill)

        pieces = {name: piece(name, arg) for name, arg in args.items()}
        return {**pieces, **self.settings(start, stop)}

    def result(self, graph: Cutter, pieces: Sequence[Operand], edges: Sequence[int]) -> Operand:
        """Returns the result of the whole call, given the results for all the intervals."""
        if self.axis is None:
            return self.combine(graph, pieces, edges)
        trimmed = []
        for piece, (start, stop) in zip(pieces, pairwise(edges), strict=True):
            first = self.surplus(start, stop) if self.surplus else 0
            trimmed.append(graph.cut(piece, self.axis, first, first + stop - start))
        return joined(trimmed, self.axis, self.size)


# A function that lists a call's cuts. It takes the result's `shape` and the call's arguments by keyword.
ListCuts = Callable[..., Iterable[Cut]]
CUTS: dict[str, ListCuts] = {}


def cuts(*kernels: str) -> Callable[[ListCuts], ListCuts]:
    """Returns a decorator that registers a function as the one that lists these kernels' cuts."""

    def register(list_cuts: ListCuts) -> ListCuts:
        CUTS.update(dict.fromkeys(kernels, list_cuts))
        return list_cuts

    return register
