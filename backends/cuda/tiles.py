"""Chooses the tiles of matrix products, convolutions and attention by rule, with no GPU to time them on.

A problem takes the largest tile of its ladder that fits shared memory and still yields a block for every
multiprocessor. If the compiled kernel then spills registers, or does not fit after all, it takes the next.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

from ptekit.backends.cuda.targets import Target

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


@dataclass(frozen=True)
class Problem:
    """`batch` products of m x k by k x n. For attention: m queries, n keys, and heads of size k."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    is_attention: bool = False


# By the size of an element. Without tensor cores, a float32 tile needs several times the registers.
_PRODUCTS = {
    2: (Tile(128, 128, 32, warps=8), Tile(64, 128, 32), Tile(64, 64, 32), Tile(32, 64, 32), Tile(32, 32, 32)),
    4: (Tile(64, 64, 16), Tile(32, 64, 16), Tile(32, 32, 16)),
}
_ATTENTION = {
    2: (Tile(128, 64, 0, warps=8, stages=2), Tile(64, 64, 0, stages=2), Tile(32, 32, 0, stages=2)),
    4: (Tile(32, 16, 0, stages=1), Tile(16, 16, 0, stages=1)),
}


def padded(extent: int) -> int:
    return max(SMALLEST, 1 << (extent - 1).bit_length())


def ladder(problem: Problem, target: Target) -> list[Tile]:
    """The tiles to try, best first."""

    def fitted(tile: Tile) -> Tile:
        k = padded(problem.k) if problem.is_attention else min(tile.k, padded(problem.k))
        stages = tile.stages if target.has_bfloat16 else 1
        return Tile(min(tile.m, padded(problem.m)), min(tile.n, padded(problem.n)), k, tile.warps, stages)

    def fits(tile: Tile) -> bool:
        if problem.is_attention:
            elements = (tile.m + 2 * tile.n * tile.stages) * tile.k
        else:
            elements = (tile.m + tile.n) * tile.k * tile.stages
        return elements * problem.itemsize <= target.shared_memory_budget

    def fills_the_gpu(tile: Tile) -> bool:
        columns = 1 if problem.is_attention else math.ceil(problem.n / tile.n)
        return problem.batch * math.ceil(problem.m / tile.m) * columns >= MULTIPROCESSORS

    *large, least = map(fitted, (_ATTENTION if problem.is_attention else _PRODUCTS)[problem.itemsize])
    tiles = [tile for tile in large if fits(tile) and fills_the_gpu(tile)] + [least] * fits(least)
    last_resort = fitted(Tile(SMALLEST, SMALLEST, SMALLEST, stages=1))
    # More warps share out the same tile's registers.
    return list(dict.fromkeys([*tiles, last_resort, replace(last_resort, warps=8)]))


class Tiling:
    """The choices of one compile."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._problems: list[Problem] = []
        self._steps_down: Counter[int] = Counter()

    def choose(self, problem: Problem) -> tuple[int, Tile]:
        """The problem's number, and its tile."""
        if problem not in self._problems:
            self._problems.append(problem)
        number = self._problems.index(problem)
        return number, ladder(problem, self._target)[self._steps_down[number]]

    def step_down(self, number: int) -> bool:
        """Moves a problem on to its next tile, if there is one."""
        has_next = self._steps_down[number] + 1 < len(ladder(self._problems[number], self._target))
        self._steps_down[number] += has_next
        return has_next
