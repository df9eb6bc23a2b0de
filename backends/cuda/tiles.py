"""Chooses the tiles of matrix products, convolutions and attention, by a tuning table or else by rule.

A problem takes the largest tile of its ladder that fits shared memory and still yields a block for every
multiprocessor. If the compiled kernel then spills registers, or does not fit after all, it takes the next.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ptekit.backends.cuda.signatures import Kind
from ptekit.backends.cuda.targets import Target
from ptekit.exir_ext.tuning import BY_RULE

# Cards of one architecture range from about 20 to 170. Using a card's own count would tie the file to it.
MULTIPROCESSORS = 80
# A kernel carries its problem's number as a constant of this name.
PROBLEM_ID = "PROBLEM_ID"
# The least extent that `tl.dot` takes.
SMALLEST = 16


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3

    def __str__(self) -> str:
        """Its name in a tuning table."""
        return f"{self.m}x{self.n}x{self.k}w{self.warps}s{self.stages}"


class TileNames:
    def __contains__(self, name: object) -> bool:
        return bool(re.fullmatch(r"\d+x\d+x\d+w\d+s\d", str(name), re.ASCII))


@dataclass(frozen=True)
class Problem:
    """`batch` products of m x k by k x n. For attention: m queries, n keys, and heads of size k."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    is_attention: bool = False
    # The text of its Signature.
    key: str = ""

    @property
    def kind(self) -> Kind:
        return (
            Kind(self.key.split()[0]) if self.key else Kind.ATTENTION if self.is_attention else Kind.PRODUCT
        )


# By the size of an element. Without tensor cores, a float32 tile needs several times the registers.
_PRODUCTS = {
    2: (Tile(128, 128, 32, warps=8), Tile(64, 128, 32), Tile(64, 64, 32), Tile(32, 64, 32), Tile(32, 32, 32)),
    4: (Tile(64, 64, 16), Tile(32, 64, 16), Tile(32, 32, 16)),
}
_ATTENTION = {
    2: (Tile(128, 64, 0, warps=8, stages=2), Tile(64, 64, 0, stages=2), Tile(32, 32, 0, stages=2)),
    4: (Tile(32, 16, 0, stages=1), Tile(16, 16, 0, stages=1)),
}
# The heads that share a key are rows of one tile, and a token has few.
_CACHED_ATTENTION = (Tile(16, 32, 0, stages=2), Tile(16, 16, 0, stages=1))
# A block sums n outputs, over k inputs at a time.
_ROW_PRODUCTS = tuple(Tile(1, n, 4096 // max(n, 8), stages=1) for n in (16, 8, 4, 2))

# What tuning tries besides: tiles that win on some cards and shapes only.
_OTHER_PRODUCTS = {
    2: (Tile(128, 256, 64, warps=8), Tile(128, 128, 64), Tile(64, 64, 64, stages=4), Tile(32, 32, 128)),
    4: (Tile(128, 64, 16, warps=8), Tile(64, 64, 32), Tile(32, 32, 64), Tile(16, 32, 64, warps=2)),
}
_OTHER_ATTENTION = {
    2: (Tile(128, 128, 0, warps=8), Tile(128, 64, 0), Tile(64, 32, 0)),
    4: (Tile(64, 32, 0, warps=8, stages=1), Tile(32, 32, 0, stages=2)),
}
_OTHER_CACHED_ATTENTION = (
    Tile(16, 32, 0, warps=2, stages=2),
    Tile(16, 64, 0, stages=2),
    Tile(16, 128, 0, stages=2),
)
_OTHER_ROW_PRODUCTS = (
    Tile(1, 1, 1024, stages=1),
    Tile(1, 4, 1024, warps=8, stages=1),
    Tile(1, 64, 64, stages=1),
)


def padded(extent: int) -> int:
    return max(SMALLEST, 1 << (extent - 1).bit_length())


def ladder(problem: Problem, target: Target) -> list[Tile]:
    """The tiles to try, best first."""

    def fills_the_gpu(tile: Tile) -> bool:
        columns = 1 if problem.kind is Kind.ATTENTION else math.ceil(problem.n / tile.n)
        return problem.batch * math.ceil(problem.m / tile.m) * columns >= MULTIPROCESSORS

    *large, least = (_fitted(tile, problem, target) for tile in _known_tiles(problem)[0])
    tiles = [tile for tile in [*filter(fills_the_gpu, large), least] if _fits(tile, problem, target)]
    smallest = (
        replace(least, k=64)
        if problem.kind is Kind.ROW_PRODUCT
        else Tile(SMALLEST, SMALLEST, SMALLEST, stages=1)
    )
    last_resort = _fitted(smallest, problem, target)
    # More warps share out the same tile's registers.
    return list(dict.fromkeys([*tiles, last_resort, replace(last_resort, warps=8)]))


def candidates(problem: Problem, target: Target) -> dict[str, Tile]:
    """By name, the tiles that a table may choose."""
    usual, others = _known_tiles(problem)
    tiles = (_fitted(tile, problem, target) for tile in (*usual, *others))
    return {str(tile): tile for tile in tiles if _fits(tile, problem, target)}


def _known_tiles(problem: Problem) -> tuple[tuple[Tile, ...], tuple[Tile, ...]]:
    """Those of the rule, and the others."""
    match problem.kind:
        case Kind.ROW_PRODUCT:
            return _ROW_PRODUCTS, _OTHER_ROW_PRODUCTS
        case Kind.CACHED_ATTENTION:
            return _CACHED_ATTENTION, _OTHER_CACHED_ATTENTION
        case Kind.ATTENTION:
            return _ATTENTION[problem.itemsize], _OTHER_ATTENTION[problem.itemsize]
    return _PRODUCTS[problem.itemsize], _OTHER_PRODUCTS[problem.itemsize]


def _fitted(tile: Tile, problem: Problem, target: Target) -> Tile:
    k = padded(problem.k) if problem.is_attention else min(tile.k, padded(problem.k))
    stages = tile.stages if target.has_bfloat16 else 1
    return Tile(min(tile.m, padded(problem.m)), min(tile.n, padded(problem.n)), k, tile.warps, stages)


def _fits(tile: Tile, problem: Problem, target: Target) -> bool:
    if problem.is_attention:
        elements = (tile.m + 2 * tile.n * tile.stages) * tile.k
    else:
        elements = (tile.m + tile.n) * tile.k * tile.stages
    return elements * problem.itemsize <= target.shared_memory_budget


class Tiling:
    """The choices of one compile. `tuned` has pairs of a problem's key and a tile's name."""

    def __init__(self, target: Target, tuned: Iterable[tuple[str, str]] = ()) -> None:
        self._target, self._tuned = target, dict(tuned)
        self.problems: list[Problem] = []
        self._steps_down: Counter[int] = Counter()

    def choose(self, problem: Problem) -> tuple[int, Tile]:
        """The problem's number, and its tile."""
        if problem not in self.problems:
            self.problems.append(problem)
        number = self.problems.index(problem)
        return number, self._ladder(number)[self._steps_down[number]]

    def form(self, number: int) -> str:
        """The name of its tile, if that is the table's."""
        problem = self.problems[number]
        return (
            str(self.choose(problem)[1])
            if self._by_table(problem) and not self._steps_down[number]
            else BY_RULE
        )

    def step_down(self, number: int) -> bool:
        """Moves a problem on to its next tile, if there is one."""
        has_next = self._steps_down[number] + 1 < len(self._ladder(number))
        self._steps_down[number] += has_next
        return has_next

    def _ladder(self, number: int) -> list[Tile]:
        problem = self.problems[number]
        return list(dict.fromkeys(filter(None, [self._by_table(problem), *ladder(problem, self._target)])))

    def _by_table(self, problem: Problem) -> Tile | None:
        return candidates(problem, self._target).get(self._tuned.get(problem.key, BY_RULE))
