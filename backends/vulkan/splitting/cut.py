"""One way of dividing a call, and the table of each kernel's ways."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels.kernel import Arguments
from ptekit.backends.vulkan.splitting.pieces import Cutter, joined
from ptekit.exir_ext.graph.sizes import Size

# Like `Cutter.cut`.
Take = Callable[[Operand, int, int, int, float | None], Operand]


@dataclass(frozen=True)
class Cut:
    """The range from 0 to `size` is divided, and the call is made once for each stretch of it."""

    size: Size
    # The parameters that are cut, each with its axis.
    operands: Mapping[str, int]
    # The result's axis, along which the pieces lie. None if each is a term of all of it.
    axis: int | None
    # Stretches start at multiples of this.
    step: int = 1
    # How many places of an operand go to one of the range. By default, one.
    ratios: Mapping[str, Fraction] | None = None
    # If an operand's stretch is not simply in proportion: its start and stop, from those of the range.
    reach: Callable[[int, int], tuple[int, int]] | None = None
    # Where in a piece's result its stretch starts, if the piece computes more than that.
    surplus: Callable[[int, int], int] | None = None
    # What an operand must hold past the end of a dynamic axis.
    fill: float | None = None
    # The other arguments that differ for a stretch.
    settings: Callable[[int, int], Arguments] = lambda *_: {}
    # Makes the result of its terms, given the edges of their stretches.
    combine: Callable[[Cutter, Sequence[Operand], Sequence[int]], Operand] = lambda graph, terms, _: total(
        graph, terms
    )

    def ratio(self, name: str) -> Fraction:
        return (self.ratios or {}).get(name, Fraction(1))

    def arguments(self, args: Arguments, take: Take, start: int, stop: int) -> dict[str, Any]:
        def piece(name: str, x: Any) -> Any:
            if name not in self.operands or x is None:
                return x
            if isinstance(x, list):
                return [piece(name, each) for each in x]
            ratio = self.ratio(name)
            first, end = self.reach(start, stop) if self.reach else (int(start * ratio), int(stop * ratio))
            return take(x, self.operands[name], first, end, self.fill)

        return {**{name: piece(name, arg) for name, arg in args.items()}, **self.settings(start, stop)}

    def result(self, graph: Cutter, pieces: Sequence[Operand], edges: Sequence[int]) -> Operand:
        if self.axis is None:
            return self.combine(graph, pieces, edges)
        kept = []
        for piece, start, stop in zip(pieces, edges, edges[1:], strict=False):
            first = self.surplus(start, stop) if self.surplus else 0
            kept.append(graph.cut(piece, self.axis, first, first + stop - start))
        return joined(kept, self.axis, self.size)


def total(graph: Cutter, terms: Sequence[Operand]) -> Operand:
    return reduce(lambda left, right: graph.call("aten.add.Tensor", left, right, 1), terms)


# By kernel. Each takes the result's `shape`, and the arguments by keyword.
CUTS: dict[str, Callable[..., Iterable[Cut]]] = {}


def cuts(*kernels: str) -> Callable[[Callable[..., Iterable[Cut]]], Callable[..., Iterable[Cut]]]:
    def register(ways: Callable[..., Iterable[Cut]]) -> Callable[..., Iterable[Cut]]:
        CUTS.update(dict.fromkeys(kernels, ways))
        return ways

    return register
