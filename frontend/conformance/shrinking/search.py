"""Searches for the shortest listing that has a case's fault, by delta debugging."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ptekit.frontend.conformance import catalog
from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.checker import Checker
from ptekit.frontend.conformance.outcomes import Fault, Outcome, outcome_of
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.conformance.shrinking.listing import Listing
from ptekit.frontend.conformance.shrinking.scripts import Script, random_like, reproducer, results_of_lines
from ptekit.frontend.conformance.shrinking.transcribing import transcribe
from ptekit.frontend.conformance.workers import Workers

Part = TypeVar("Part")

# The search for one case makes at most this many exports. Fewer may hang, since each takes a whole timeout.
_MOST_TRIALS = 120
_MOST_HANGS = 8
# A script is of no use if it must spell out more elements than this.
_MOST_LITERAL_ELEMENTS = 4096


def shrink(name: str, outcome: Outcome, settings: Settings, workers: Workers) -> str | None:
    """Returns a short script with the fault of a wrong case, or None if no listing of it has that fault."""
    listing = workers.run(partial(_transcribe_by_name, name))
    if not isinstance(listing, Listing):
        return None
    search = _Search(listing, outcome.fault, workers)
    if not search.adopt(listing):
        return None
    search.shorten()
    search.randomize_values()
    literal_elements = sum(value.recorded.numel() for value in search.best.values if not value.code)
    return reproducer(search.best, settings) if literal_elements <= _MOST_LITERAL_ELEMENTS else None


class _Search:
    """Keeps the simplest listing so far that has the fault."""

    def __init__(self, listing: Listing, fault: Fault | None, workers: Workers) -> None:
        self.best = listing
        self._fault = fault
        self._workers = workers
        self._tried: set[str] = set()
        self._hangs = 0

    def adopt(self, candidate: Listing) -> bool:
        """Tries a candidate, keeps it if it has the fault, and says whether it has."""
        if candidate.is_empty:
            return False
        script = Script.of(candidate)
        if script.source in self._tried:
            return False
        self._tried.add(script.source)
        fault = self._workers.run(partial(_check_script, script)).fault
        self._hangs += fault is Fault.HANG
        if fault is self._fault:
            self.best = candidate
        return fault is self._fault

    def shorten(self) -> None:
        """Removes outputs, calls, lines and updates, until none can go."""
        before = None
        while before is not self.best:
            before = self.best
            self._remove(lambda: self.best.outputs, Listing.without_outputs)
            self._remove(lambda: range(len(self.best.calls)), Listing.without_calls)
            self._remove(lambda: [line.name for line in self.best.lines], self._without_lines)
            self._remove(lambda: list(self.best.updates), Listing.without_updates)

    def randomize_values(self) -> None:
        """Replaces the recorded tensors with short expressions: all at once, or else one at a time."""
        everything = range(len(self.best.values))
        if self._randomize(everything):
            return
        for position in everything:
            if self._may_go_on:
                self._randomize([position])

    @property
    def _may_go_on(self) -> bool:
        return len(self._tried) < _MOST_TRIALS and self._hangs < _MOST_HANGS

    def _remove(
        self, parts: Callable[[], Sequence[Part]], without: Callable[[Listing, Sequence[Part]], Listing]
    ) -> None:
        """Tries to remove each half of the parts, then each quarter, and so on down to single parts."""
        size = (len(parts()) + 1) // 2
        while size:
            start = 0
            while start < len(parts()) and self._may_go_on:
                if not self.adopt(without(self.best, parts()[start : start + size])):
                    start += size
            size //= 2

    def _without_lines(self, listing: Listing, names: Sequence[str]) -> Listing:
        has_tensors = any(line.is_tensor for line in listing.lines)
        return listing.without_lines(names, results_of_lines(listing)) if has_tensors else listing

    def _randomize(self, positions: Sequence[int]) -> bool:
        values = [self.best.values[position] for position in positions]
        for same_range in (False, True):
            codes = {value: random_like(value.recorded, same_range=same_range) for value in values}
            if self.adopt(self.best.with_code({value: code for value, code in codes.items() if code})):
                return True
        return False


def _transcribe_by_name(name: str, checker: Checker) -> Listing | None:
    case = catalog.load(name)
    return transcribe(case) if isinstance(case, Case) else None


def _check_script(script: Script, checker: Checker) -> Outcome:
    return outcome_of(lambda: checker.check(script.case()))
