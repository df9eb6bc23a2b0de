"""`ptekit bundle`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from ptekit.exir_ext.formatting import counted
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.files import require_free


@click.command()
@click.argument("files", nargs=-1, required=True, type=Path, metavar="FILE.pte...")
@click.option("-o", "--output", required=True, type=Path, metavar="DIR", help="A new or an empty folder.")
@click.option(
    "--rtol",
    type=float,
    help="The error allowed, relative to the largest output. By default, it follows the dtypes.",
)
@prints_result
def bundle(files: Sequence[Path], output: Path, rtol: float | None) -> Result:
    """Writes a folder whose `check` tests and times programs on a Linux machine with no Python.

    Each FILE.pte needs its FILE.samples.ptd. A folder from `tune --write-candidates` may stand for one.
    """
    from ptekit.frontend.bundling.trials import trials_of
    from ptekit.frontend.bundling.writing import write_bundle

    require_free(output)
    trials = [trial for path in files for trial in trials_of(path, rtol)]
    size = write_bundle(trials, output)
    names = list(dict.fromkeys(trial.name for trial in trials))
    warnings = list(dict.fromkeys(trial.warning for trial in trials if trial.warning))
    lines = [
        f"wrote {output}: {counted(len(names), 'check')}, {size / 1e6:.1f} MB",
        *(f"warning: {text}" for text in warnings),
        f"copy it to the machine, and run {shlex.quote(str(output / 'check'))}",
    ]
    return Result({"folder": output, "bytes": size, "checks": names, "warnings": warnings}, "\n".join(lines))
