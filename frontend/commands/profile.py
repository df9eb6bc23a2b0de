"""`ptekit profile`."""

from collections.abc import Sequence
from pathlib import Path

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.files import check_outputs, write_together


@click.command()
@click.argument("program", type=Path, metavar="FILE.pte")
@click.argument("other", type=Path, required=False, metavar="[OTHER.pte]")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="An input, as for `ptekit run`. By default, inputs are random.",
)
@click.option("--method", metavar="NAME", help="The method to profile. By default, forward.")
@click.option(
    "--data", type=Path, metavar="FILE.ptd", help="The weights, if they are not beside the program."
)
@click.option(
    "--runs",
    type=click.IntRange(1, 20),
    default=5,
    show_default=True,
    help="The number of timed runs after the first.",
)
@click.option("--etdump", type=Path, metavar="FILE", help="Read the times from this ETDump, and run nothing.")
@click.option("--estimate", is_flag=True, help="Count bytes and arithmetic, and run nothing.")
@click.option(
    "--rows",
    type=click.IntRange(min=0),
    default=8,
    show_default=True,
    help="The rows of each table, or 0 for all.",
)
@click.option("--html", type=Path, metavar="OUT.html", help="Also write the page of `inspect`, with times.")
@click.option("--save-etdump", type=Path, metavar="OUT", help="Also write the runtime's ETDump.")
@prints_result
def profile(
    program: Path,
    other: Path | None,
    inputs: Sequence[Path],
    method: str | None,
    data: Path | None,
    runs: int,
    etdump: Path | None,
    estimate: bool,
    rows: int,
    html: Path | None,
    save_etdump: Path | None,
) -> Result:
    """Times FILE.pte by call, module and source line, or compares two files' size, time and outputs."""
    check_outputs([html, save_etdump], [program, *inputs, *filter(None, [other, etdump, data])])
    if other and (data or etdump or html or save_etdump):
        raise UsageError("--data, --etdump, --html and --save-etdump are for one program")
    runs_nothing = etdump or estimate
    if (etdump and estimate) or (runs_nothing and (save_etdump or inputs)):
        raise UsageError(
            "--etdump and --estimate run nothing: give one of them, and no --input or --save-etdump"
        )

    from ptekit.frontend.execution.etdump import read_trace
    from ptekit.frontend.inspection import inspect
    from ptekit.frontend.profiling.findings import Comparison, Profile

    inspection = inspect(program)
    dump = None
    result = Profile.estimated(inspection, method)
    if other and estimate:
        comparison = Comparison([result, Profile.estimated(inspect(other), method)])
        return Result(comparison.as_dict(), comparison.text())
    if etdump:
        result = result.with_trace(read_trace(etdump, result.method), f"the device that wrote {etdump}")
    elif not estimate:
        from ptekit.frontend.execution.program import load
        from ptekit.frontend.profiling.measuring import TimingSettings, compare, measure

        settings = TimingSettings(method, inputs, runs)
        if other:
            comparison = compare([program, other], settings)
            return Result(comparison.as_dict(), comparison.text())
        with load(program, data=data) as loaded:
            result, dump = measure(loaded, settings)
    if save_etdump and not dump:
        raise UsageError(f"there is no ETDump to save, since {result.notes[0]}")
    files = {save_etdump: dump} if save_etdump and dump else {}
    if html:
        files[html] = inspection.with_times(result.method).html().encode(errors="replace")
    write_together(files)
    return Result(result.as_dict(), "\n".join([result.text(rows), *(f"wrote {path}" for path in files)]))
