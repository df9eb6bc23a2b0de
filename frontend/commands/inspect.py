"""`ptekit inspect`."""

from pathlib import Path

import click

from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.files import check_outputs, write_atomically


@click.command()
@click.argument("program", type=Path, metavar="FILE.pte")
@click.option("--html", type=Path, metavar="OUT.html", help="Also write a page with pictures of the program.")
@click.option("--calls", is_flag=True, help="List every call, those inside delegates too.")
@click.option("--weights", is_flag=True, help="List the bytes of every weight and module.")
@click.option(
    "--target",
    metavar="NAME",
    help="Fail unless it fits this family of GPUs, or file from `vulkaninfo --json`.",
)
@click.option(
    "--profile",
    type=Path,
    metavar="FILE",
    help="Times for the page: an ETDump, or the .json of `ptekit profile`.",
)
@prints_result
def inspect(
    program: Path, html: Path | None, calls: bool, weights: bool, target: str | None, profile: Path | None
) -> Result:
    """Describes any ExecuTorch program, and checks its delegates. It runs nothing from the file."""
    check_outputs([html], inputs=[program, *filter(None, [profile])])

    from ptekit.frontend import inspection

    contents = inspection.inspect(program, target=target)
    if profile:
        from ptekit.frontend.profiling.findings import timed_method

        contents = contents.with_times(timed_method(contents, profile))
    text = contents.text(calls=calls, weights=weights)
    if html:
        write_atomically(html, contents.html().encode(errors="replace"))
        text += f"\nwrote {html}"
    failures = [
        f"the runtime would fail on {program}, or be wrong: {problem}" for problem in contents.problems
    ]
    failures += [f"{program} does not fit {target}: {misfit}" for misfit in contents.misfits]
    failure = PtekitError(failures[0]) if failures else None
    return Result(contents.as_dict(), text, failure)
