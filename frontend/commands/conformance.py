"""`ptekit conformance`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.patches.lazy_imports import import_for_export
from ptekit.frontend.commands.request_flags import RequestFlags, parse_flags, takes_flags_of
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.conformance.settings import RUNNERS, Settings
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.files import check_outputs, write_atomically

if TYPE_CHECKING:
    from ptekit.frontend.conformance.results import Results

_LONGEST_TIMEOUT = 10**6


@click.command()
@click.argument("backend")
@click.option(
    "--suite",
    "suites",
    multiple=True,
    metavar="NAME",
    help="contract, operators, random-layers, random-methods or models. It may repeat. By default, all.",
)
@click.option(
    "--case",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="A case's name, or a pattern such as 'operators/conv2d*'. It may repeat.",
)
@click.option(
    "--count",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="The most cases from each suite but the contract. By default, all, and 100 of each random suite.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**48), default=0, metavar="N", help="The random suites' first seed."
)
@click.option("--list", "only_lists", is_flag=True, help="Print the chosen cases' names, and check nothing.")
@takes_flags_of("options", "quantize")
@click.option(
    "--runner",
    type=click.Choice(RUNNERS),
    help="Run on the backend's runtime, or on its run_payload. By default, the runtime if there is one.",
)
@click.option(
    "--rtol", type=float, help="The error allowed, over eager's largest output. By default, it is measured."
)
@click.option(
    "--known-failures", type=Path, metavar="FILE", help="The cases that may be wrong, one name to a line."
)
@click.option(
    "--update-known-failures",
    "updates",
    is_flag=True,
    help="Make that file agree with this run, which then passes.",
)
@click.option("--junit", type=Path, metavar="FILE.xml", help="Also write the results as JUnit XML.")
@click.option(
    "--shrink",
    "most_shrunk",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    metavar="N",
    help="Shrink the first N wrong programs to short scripts.",
)
@click.option("--reproducers", type=Path, metavar="DIR", help="Also write those scripts into this folder.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, _LONGEST_TIMEOUT, min_open=True),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="A case that takes longer has hung.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="How many cases to check at once."
)
@prints_result
def conformance(
    backend: str,
    suites: Sequence[str],
    patterns: Sequence[str],
    count: int | None,
    seed: int,
    only_lists: bool,
    flags: RequestFlags,
    runner: str | None,
    rtol: float | None,
    known_failures: Path | None,
    updates: bool,
    junit: Path | None,
    most_shrunk: int,
    reproducers: Path | None,
    timeout: float,
    jobs: int,
) -> Result:
    """Checks BACKEND against its contract, and against eager PyTorch on operators, programs and models.

    Each case is right, refused or wrong. The exit status is 1 if one is wrong.
    """
    if updates and not known_failures:
        raise UsageError("--update-known-failures needs the file: name it with --known-failures")
    if math.isnan(timeout):
        raise UsageError("--timeout must be a number of seconds")
    rewritten = known_failures if updates else None
    check_outputs([junit, rewritten], inputs=[known_failures] if known_failures and not updates else [])
    if reproducers:
        _check_folder(reproducers)
    settings = Settings(backend, **parse_flags(flags), runner=runner, rtol=rtol)

    import_for_export()
    from ptekit.frontend.conformance.catalog import Selection
    from ptekit.frontend.conformance.junit import junit_xml
    from ptekit.frontend.conformance.known_failures import KnownFailures
    from ptekit.frontend.conformance.running import run_conformance

    known = KnownFailures()
    if known_failures and (known_failures.exists() or not updates):
        known = KnownFailures.read(known_failures)
    load_backend(backend)
    names = Selection(suites, patterns, count, seed).names()
    if only_lists:
        return Result({"cases": names}, "\n".join(names))

    results = run_conformance(
        settings, names, known.names, jobs=jobs, timeout=timeout, most_shrunk=most_shrunk
    )
    lines = [results.summary()]
    if junit:
        write_atomically(junit, junit_xml(results))
    if reproducers:
        lines += [f"wrote {path}" for path in _write_reproducers(results, reproducers)]
    if rewritten:
        new = {case.name: case.outcome.first_line for case in results.new_failures}
        write_atomically(rewritten, known.updated(without=results.stale, adding=new).encode(errors="replace"))
        lines.append(f"wrote {rewritten}: {len(new)} added, {len(results.stale)} removed")
    return Result(results.as_dict(), "\n".join(lines), None if rewritten else results.error)


def _check_folder(folder: Path) -> None:
    """Raises a UsageError unless files can be written in the folder, which need not exist yet."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"cannot write into {folder}: it is not a directory")
    check_outputs([folder / "case.py" if folder.exists() else folder], inputs=())


def _write_reproducers(results: "Results", folder: Path) -> list[Path]:
    paths = []
    for case in results.cases:
        if case.reproducer:
            folder.mkdir(exist_ok=True)
            paths.append(folder / f"{case.name.replace('/', '-')}.py")
            write_atomically(paths[-1], case.reproducer.encode())
    return paths
