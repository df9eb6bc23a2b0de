"""Finds cases by name, and chooses those that a run checks. A case is named `SUITE/NAME`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeAlias

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.checker import Checker
from ptekit.frontend.conformance.outcomes import Outcome, outcome_of
from ptekit.frontend.conformance.suites import contract, models, operators, random_layers, random_methods

CONTRACT = "contract"
_SEEDS_BY_DEFAULT = 100
_SEED = re.compile(r"0|[1-9][0-9]{0,17}")

# Takes names, a count and a seed, and returns the names to check.
_Sampler: TypeAlias = Callable[[list[str], int, int], list[str]]


def _all(names: list[str], count: int, seed: int) -> list[str]:
    return names


def _first(names: list[str], count: int, seed: int) -> list[str]:
    return names[:count]


def _spread(names: list[str], count: int, seed: int) -> list[str]:
    """Returns names at even steps, from an offset that the seed gives."""
    count = min(count, len(names))
    positions = sorted((seed + step * len(names) // count) % len(names) for step in range(count))
    return [names[position] for position in positions]


@dataclass(frozen=True)
class _Suite:
    # Returns a case by its name within the suite.
    load: Callable[[str], Case | contract.Check]
    # Lists the cases. A random suite has no list, since every seed is a case.
    names: Callable[[], list[str]] | None = None
    sample: _Sampler = _first

    def has(self, name: str) -> bool:
        return name in self.names() if self.names else bool(_SEED.fullmatch(name))


SUITES = {
    CONTRACT: _Suite(contract.CHECKS.__getitem__, lambda: list(contract.CHECKS), _all),
    "operators": _Suite(lambda name: operators.cases()[name], lambda: list(operators.cases()), _spread),
    "random-layers": _Suite(lambda seed: random_layers.case(int(seed))),
    "random-methods": _Suite(lambda seed: random_methods.case(int(seed))),
    "models": _Suite(models.case, lambda: list(models.MODELS)),
}


def exists(name: str) -> bool:
    suite, _, inner = name.partition("/")
    return suite in SUITES and SUITES[suite].has(inner)


def load(name: str) -> Case | contract.Check:
    suite, _, inner = name.partition("/")
    return SUITES[suite].load(inner)


def check_by_name(name: str, checker: Checker) -> Outcome:
    def check() -> str | None:
        case = load(name)
        return checker.check(case) if isinstance(case, Case) else case(checker)

    return outcome_of(check)


def suggestion(name: str) -> str:
    """Returns a question that offers the closest name of a case, to follow a sentence, if any is close."""
    close = get_close_matches(name, Selection().names(), n=1, cutoff=0.8)
    return f" Did you mean {close[0]}?" if close else ""


@dataclass(frozen=True)
class Selection:
    """The cases that a run checks."""

    # The suites to take cases from. By default, that is all of them.
    suites: Sequence[str] = ()
    # Names of cases, or patterns with the shell's wildcards. By default, every case matches.
    patterns: Sequence[str] = ()
    # The most cases to take from each suite but the contract, apart from those that are given by name.
    count: int | None = None
    # The first seed of the random suites.
    seed: int = 0

    def names(self) -> list[str]:
        for suite in self.suites:
            if suite not in SUITES:
                raise unknown_name("suite", suite, SUITES)
        suites = [suite for suite in SUITES if suite in (self.suites or SUITES)]
        named = [name for name in self.patterns if name.partition("/")[0] in suites and exists(name)]
        wildcards = [pattern for pattern in self.patterns or ["*"] if pattern not in named]
        sampled = []
        unmatched = list(wildcards)
        for suite in suites if wildcards else ():
            matching = [name for name in self._offered_by(suite) if _matches(name, wildcards)]
            unmatched = [pattern for pattern in unmatched if not _matches_any(matching, pattern)]
            sampled += SUITES[suite].sample(matching, self.count or len(matching), self.seed)
        if unmatched:
            where = f" of {' or '.join(suites)}" if self.suites else ""
            raise UsageError(f"no case{where} matches {unmatched[0]!r}.{suggestion(unmatched[0])}")
        return list(dict.fromkeys([*sampled, *named]))

    def _offered_by(self, suite: str) -> list[str]:
        list_names = SUITES[suite].names
        seeds = range(self.seed, self.seed + (self.count or _SEEDS_BY_DEFAULT))
        return [f"{suite}/{name}" for name in (list_names() if list_names else seeds)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _matches_any(names: Sequence[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
