"""Selects a tile for each problem of one compile, from a tuning table or else by the heuristic."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.tiles import Tile, TilingProblem, candidates, ranked_tiles
from ptekit.exir_ext.tuning import BY_RULE

# A tiled kernel carries its problem's id in a constexpr of this name.
PROBLEM_ID = "PROBLEM_ID"


@dataclass(frozen=True)
class TileChoice:
    """The tile that a library uses for one problem. The names of the fields are keys in its manifest."""

    problem: TilingProblem
    # The variant as a tuning table names it: the tile's name, or BY_RULE if the heuristic chose the tile.
    form: str
    tile: str
    launches: int
    # The kernels that compute the problem have this id too. It is None in files from older releases.
    problem_id: int | None = None


class TileSelector:
    """Remembers the problems of one compile, and the tiles that have been rejected for each."""

    def __init__(self, target: Target, tuned: Iterable[tuple[str, str]] = ()) -> None:
        """Takes a tuning table's choices in `tuned`, as pairs of a problem's key and a tile's name."""
        self._target = target
        self._tuned = dict(tuned)
        # A problem's id is its index here.
        self._problems: list[TilingProblem] = []
        self._rejections: Counter[int] = Counter()

    def select(self, problem: TilingProblem) -> tuple[int, Tile]:
        """Returns the problem's id and its current tile."""
        if problem not in self._problems:
            self._problems.append(problem)
        problem_id = self._problems.index(problem)
        return problem_id, self._current_tile(problem_id)

    def is_tuned(self, problem_id: int) -> bool:
        """Says whether the problem's current tile is the one from the tuning table."""
        return self._tuned_tile(problem_id) is not None and not self._rejections[problem_id]

    def reject(self, problem_id: int) -> bool:
        """Moves a problem on to its next tile, and says whether there was one."""
        if self._rejections[problem_id] + 1 == len(self._tiles(problem_id)):
            return False
        self._rejections[problem_id] += 1
        return True

    def choices(self, launches: Counter[int | None]) -> list[TileChoice]:
        """Returns the choice for each problem that is launched. `launches` counts them by id."""
        choices = []
        for problem_id, problem in enumerate(self._problems):
            if launches[problem_id]:
                tile = str(self._current_tile(problem_id))
                variant = tile if self.is_tuned(problem_id) else BY_RULE
                choices.append(TileChoice(problem, variant, tile, launches[problem_id], problem_id))
        return choices

    def _current_tile(self, problem_id: int) -> Tile:
        return self._tiles(problem_id)[self._rejections[problem_id]]

    def _tiles(self, problem_id: int) -> list[Tile]:
        """Returns all the tiles to try for a problem, in order."""
        tiles = ranked_tiles(self._problems[problem_id], self._target)
        if tuned := self._tuned_tile(problem_id):
            return list(dict.fromkeys([tuned, *tiles]))
        return tiles

    def _tuned_tile(self, problem_id: int) -> Tile | None:
        problem = self._problems[problem_id]
        return candidates(problem, self._target).get(self._tuned.get(problem.key, BY_RULE))
