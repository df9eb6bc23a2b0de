"""The results of a conformance run, as data and as text."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.conformance.outcomes import Outcome, Status

_COLUMN = 9


@dataclass(frozen=True)
class CaseResult:
    name: str
    outcome: Outcome
    seconds: float
    # Whether the known-failures file lists the case.
    is_listed: bool = False
    # A short script that is wrong in the same way.
    reproducer: str | None = None

    @property
    def suite(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_new_failure(self) -> bool:
        return self.outcome.status is Status.WRONG and not self.is_listed

    @property
    def is_known_failure(self) -> bool:
        return self.outcome.status is Status.WRONG and self.is_listed

    def __str__(self) -> str:
        status = "WRONG" if self.is_new_failure else self.outcome.status
        known = " (known)" if self.is_known_failure else ""
        return f"{status:<{_COLUMN}}{self.name}{known}  {self.outcome.first_line}".rstrip()

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.outcome.status,
            "fault": self.outcome.fault,
            "detail": self.outcome.detail,
            "known": self.is_known_failure,
            "seconds": round(self.seconds, 3),
            "reproducer": self.reproducer,
        }


@dataclass(frozen=True)
class Results:
    backend: str
    runs_on: str
    cases: Sequence[CaseResult]
    # The known failures that are no longer wrong or no longer exist, each with a sentence that says so.
    stale: Mapping[str, str]

    @property
    def new_failures(self) -> list[CaseResult]:
        return [case for case in self.cases if case.is_new_failure]

    @property
    def by_suite(self) -> dict[str, list[CaseResult]]:
        suites: dict[str, list[CaseResult]] = {}
        for case in self.cases:
            suites.setdefault(case.suite, []).append(case)
        return suites

    @property
    def error(self) -> PtekitError | None:
        """Returns why the run fails, or None if it passes."""
        reasons = []
        if self.new_failures:
            reasons.append(
                f"the {self.backend} backend is wrong on {counted(len(self.new_failures), 'case')}"
            )
        if self.stale:
            reasons.append(
                f"{counted(len(self.stale), 'known failure')} must leave the file, "
                "which --update-known-failures rewrites"
            )
        return PtekitError(", and ".join(reasons)) if reasons else None

    def as_dict(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "runs_on": self.runs_on,
            "counts": _counts(self.cases),
            "suites": {suite: _counts(cases) for suite, cases in self.by_suite.items()},
            "cases": [case.as_dict() for case in self.cases],
            "stale": dict(self.stale),
        }

    def summary(self) -> str:
        """Returns the text that follows the line of each case: what is wrong, and then the counts."""
        paragraphs = []
        for case in self.new_failures:
            paragraphs.append(f"{case.name} is wrong: {case.outcome}")
            if case.reproducer:
                paragraphs.append(textwrap.indent(case.reproducer.rstrip(), "    "))
        if self.stale:
            paragraphs.append("\n".join(self.stale.values()))
        return "\n\n".join([*paragraphs, self._table()])

    def _table(self) -> str:
        rows: dict[str, Sequence[object]] = {"": list(Status)}
        for suite, cases in {**self.by_suite, "all": self.cases}.items():
            rows[suite] = list(_counts(cases).values())
        width = max(map(len, rows))
        lines = [
            label.ljust(width) + "".join(str(cell).rjust(_COLUMN) for cell in cells)
            for label, cells in rows.items()
        ]
        if known := sum(case.is_known_failure for case in self.cases):
            lines.append(f"The wrong cases include {counted(known, 'known failure')}.")
        return "\n".join(lines)


def _counts(cases: Sequence[CaseResult]) -> dict[Status, int]:
    counts = Counter(case.outcome.status for case in cases)
    return {status: counts[status] for status in Status}
