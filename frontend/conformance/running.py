"""Drives a conformance run: checks the chosen cases, and then shrinks those that are newly wrong."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ptekit.exir_ext.channels import stream
from ptekit.frontend.conformance import catalog
from ptekit.frontend.conformance.checker import Checker
from ptekit.frontend.conformance.outcomes import Status
from ptekit.frontend.conformance.results import CaseResult, Results
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.conformance.shrinking.search import shrink
from ptekit.frontend.conformance.workers import Workers


def run_conformance(
    settings: Settings,
    names: Sequence[str],
    known_failures: Sequence[str],
    *,
    jobs: int,
    timeout: float,
    most_shrunk: int,
) -> Results:
    """Checks the named cases, and streams a line for each as it ends."""
    with Checker(settings) as checker:
        runs_on = checker.runs_on
    stream(f"backend  {settings.backend}\nruns on  {runs_on}\n\n")
    cases = []
    with Workers(settings, jobs, timeout) as workers:
        ended = workers.map(partial(catalog.check_by_name, name) for name in names)
        for name, (outcome, seconds) in zip(names, ended, strict=True):
            cases.append(CaseResult(name, outcome, seconds, is_listed=name in known_failures))
            stream(f"{cases[-1]}\n")
        for position, case in enumerate(cases):
            if case.is_new_failure and most_shrunk and case.suite != catalog.CONTRACT:
                stream(f"shrinking {case.name}\n")
                cases[position] = replace(case, reproducer=shrink(case.name, case.outcome, settings, workers))
                most_shrunk -= 1
    stream("\n")
    return Results(settings.backend, runs_on, cases, _stale(known_failures, cases))


def _stale(known_failures: Sequence[str], cases: Sequence[CaseResult]) -> dict[str, str]:
    """Finds the entries that must go. One whose case was not chosen, or was skipped, may still be true."""
    statuses = {case.name: case.outcome.status for case in cases}
    stale = {}
    for name in known_failures:
        if statuses.get(name) in (Status.RIGHT, Status.REFUSED):
            stale[name] = f"{name} is a known failure, and is now {statuses[name]}."
        elif not catalog.exists(name):
            stale[name] = f"{name} is a known failure, and there is no such case.{catalog.suggestion(name)}"
    return stale
