"""The tiles of matmuls, convolutions and attention, and the heuristic that ranks them.

A problem takes the largest tile that fits shared memory and still yields a block for every multiprocessor.
If the compiled kernel then spills registers, or does not fit after all, the problem takes the next tile.
"""

import math
import re
from dataclasses import dataclass, replace

from ptekit.backends.cuda.targets import WARP_SIZE, Target
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature

# GPUs of one architecture have from about 20 to 170. Using one GPU's own count would tie the file to it.
MULTIPROCESSORS = 80
# The smallest extent that `tl.dot` takes.
_SMALLEST_EXTENT = 16
_WIDEST_LOAD_BITS = 128


@dataclass(frozen=True)
class Tile:
    """The part of a problem that one block computes, with its warps and its pipeline's stages."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3

    def __str__(self) -> str:
        """Returns the tile's name in a tuning table."""
        return f"{self.m}x{self.n}x{self.k}w{self.warps}s{self.stages}"


class TileNames:
    """The set of all well-formed names of tiles."""

    def __contains__(self, name: object) -> bool:
        return bool(re.fullmatch(r"\d+x\d+x\d+w\d+s\d", str(name), re.ASCII))


@dataclass(frozen=True)
class TilingProblem:
    """`batch` matmuls of m x k by k x n. Attention has m queries, n keys, and heads of size k.

    The names of the fields are keys in a library's manifest.
    """

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    is_attention: bool = False
    # The text of the call's Signature.
    key: str = ""

    @property
    def kind(self) -> ProblemKind:
        if self.key:
            return ProblemKind(self.key.split()[0])
        return ProblemKind.ATTENTION if self.is_attention else ProblemKind.MATMUL


# The heuristic's tiles, largest first. The dicts are keyed by an element's size in bytes: without tensor
# cores, a float32 tile needs several times the registers. Attention's k is always the whole head.
_MATMUL_TILES = {
    2: (Tile(128, 128, 32, warps=8), Tile(64, 128, 32), Tile(64, 64, 32), Tile(32, 64, 32), Tile(32, 32, 32)),
    4: (Tile(64, 64, 16), Tile(32, 64, 16), Tile(32, 32, 16)),
}
_ATTENTION_TILES = {
    2: (Tile(128, 64, 0, warps=8, stages=2), Tile(64, 64, 0, stages=2), Tile(32, 32, 0, stages=2)),
    4: (Tile(32, 16, 0, stages=1), Tile(16, 16, 0, stages=1)),
}
# The query heads that share a key head are the rows of a tile, and one token has few of them.
_CACHED_ATTENTION_TILES = (Tile(16, 32, 0, stages=2), Tile(16, 16, 0, stages=1))
# A block sums n outputs, over k inputs at a time.
_GEMV_TILES = (
    Tile(1, 16, 256, stages=1),
    Tile(1, 8, 512, stages=1),
    Tile(1, 4, 512, stages=1),
    Tile(1, 2, 512, stages=1),
)

# Tuning also tries these tiles, which win only on some GPUs and shapes.
_EXTRA_MATMUL_TILES = {
    2: (Tile(128, 256, 64, warps=8), Tile(128, 128, 64), Tile(64, 64, 64, stages=4), Tile(32, 32, 128)),
    4: (Tile(128, 64, 16, warps=8), Tile(64, 64, 32), Tile(32, 32, 64), Tile(16, 32, 64, warps=2)),
}
_EXTRA_ATTENTION_TILES = {
    2: (Tile(128, 128, 0, warps=8), Tile(128, 64, 0), Tile(64, 32, 0)),
    4: (Tile(64, 32, 0, warps=8, stages=1), Tile(32, 32, 0, stages=2)),
}
_EXTRA_CACHED_ATTENTION_TILES = (
    Tile(16, 32, 0, warps=2, stages=2),
    Tile(16, 64, 0, stages=2),
    Tile(16, 128, 0, stages=2),
)
_EXTRA_GEMV_TILES = (
    Tile(1, 1, 1024, stages=1),
    Tile(1, 4, 1024, warps=8, stages=1),
    Tile(1, 64, 64, stages=1),
)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def padded(extent: int) -> int:
    """Rounds an extent up to one that `tl.dot` takes."""
    return max(_SMALLEST_EXTENT, next_power_of_two(extent))


def ranked_tiles(problem: TilingProblem, target: Target) -> list[Tile]:
    """Returns the tiles to try when there is no tuning table, best first."""
    heuristic_tiles, _ = _known_tiles(problem)
    if _is_strided_float32_convolution(problem):
        # Its addresses take more registers, so the largest tile would spill and Inductor would run again.
        heuristic_tiles = heuristic_tiles[1:]
    *larger, smallest = (_adapted(tile, problem, target) for tile in heuristic_tiles)
    tiles = [tile for tile in larger if _fills_the_gpu(tile, problem)] + [smallest]
    tiles = [tile for tile in tiles if _fits_shared_memory(tile, problem, target)]

    if problem.kind is ProblemKind.GEMV:
        tiles = [_with_wide_loads(tile, problem) for tile in tiles]
        last_resort = replace(smallest, k=64)
    else:
        last_resort = Tile(_SMALLEST_EXTENT, _SMALLEST_EXTENT, _SMALLEST_EXTENT, stages=1)
    last_resort = _adapted(last_resort, problem, target)
    # With more warps, each thread needs fewer registers for the same tile.
    return list(dict.fromkeys([*tiles, last_resort, replace(last_resort, warps=8)]))


def candidates(problem: TilingProblem, target: Target) -> dict[str, Tile]:
    """Returns the tiles that a tuning table may choose, by name."""
    heuristic_tiles, extra_tiles = _known_tiles(problem)
    tiles = (_adapted(tile, problem, target) for tile in (*heuristic_tiles, *extra_tiles))
    return {str(tile): tile for tile in tiles if _fits_shared_memory(tile, problem, target)}


def _known_tiles(problem: TilingProblem) -> tuple[tuple[Tile, ...], tuple[Tile, ...]]:
    """Returns the heuristic's tiles, and the extra tiles that only tuning tries."""
    match problem.kind:
        case ProblemKind.GEMV:
            return _GEMV_TILES, _EXTRA_GEMV_TILES
        case ProblemKind.CACHED_ATTENTION:
            return _CACHED_ATTENTION_TILES, _EXTRA_CACHED_ATTENTION_TILES
        case ProblemKind.ATTENTION:
            return _ATTENTION_TILES[problem.itemsize], _EXTRA_ATTENTION_TILES[problem.itemsize]
    return _MATMUL_TILES[problem.itemsize], _EXTRA_MATMUL_TILES[problem.itemsize]


def _adapted(tile: Tile, problem: TilingProblem, target: Target) -> Tile:
    """Shrinks a tile to the problem, and drops its pipelining on a GPU that has none."""
    return Tile(
        m=min(tile.m, padded(problem.m)),
        n=min(tile.n, padded(problem.n)),
        k=padded(problem.k) if problem.is_attention else min(tile.k, padded(problem.k)),
        warps=tile.warps,
        stages=tile.stages if target.is_ampere_or_later else 1,
    )


def _is_strided_float32_convolution(problem: TilingProblem) -> bool:
    is_float32_convolution = problem.kind is ProblemKind.CONVOLUTION and problem.itemsize == 4
    return is_float32_convolution and max(Signature.parse(problem.key).numbers["stride"]) > 1


def _with_wide_loads(tile: Tile, problem: TilingProblem) -> Tile:
    """Leaves a GEMV's tile with no more threads than can each load 128 bits of its weights at once."""
    bits = Signature.parse(problem.key).number("bits") or 8 * problem.itemsize
    warps = tile.n * tile.k * bits // (_WIDEST_LOAD_BITS * WARP_SIZE)
    return replace(tile, warps=min(tile.warps, max(warps, 1)))


def _fills_the_gpu(tile: Tile, problem: TilingProblem) -> bool:
    # A block of flash attention loops over all the keys.
    columns = 1 if problem.kind is ProblemKind.ATTENTION else math.ceil(problem.n / tile.n)
    return problem.batch * math.ceil(problem.m / tile.m) * columns >= MULTIPROCESSORS


def _fits_shared_memory(tile: Tile, problem: TilingProblem, target: Target) -> bool:
    if problem.is_attention:
        # It holds the queries once, and the keys and values for each stage.
        elements = (tile.m + 2 * tile.n * tile.stages) * tile.k
    else:
        elements = (tile.m + tile.n) * tile.k * tile.stages
    return elements * problem.itemsize <= target.shared_memory_budget
