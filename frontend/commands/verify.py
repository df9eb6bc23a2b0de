"""`ptekit verify`."""

from pathlib import Path

import click

from ptekit.frontend.commands.model_flags import MODEL_HELP, ModelFlags, takes_model_flags
from ptekit.frontend.commands.result import Result, prints_result


@click.command(epilog=MODEL_HELP)
@click.argument("program", type=Path, metavar="FILE.pte")
@takes_model_flags
@click.option("--method", metavar="NAME", help="The one method to check. By default, each that MODEL has.")
@click.option(
    "--data", type=Path, metavar="FILE.ptd", help="The program's weights, if they are not beside it."
)
@click.option(
    "--rtol", type=float, help="The error allowed, over eager's largest output. By default, it is measured."
)
@click.option("--atol", type=float, default=0.0, help="An absolute error that is allowed on top.")
@click.option(
    "--target",
    metavar="NAME",
    help="Run it with the limits of this family of GPUs, or file from `vulkaninfo --json`.",
)
@prints_result
def verify(
    program: Path,
    source: ModelFlags,
    method: str | None,
    data: Path | None,
    rtol: float | None,
    atol: float,
    target: str | None,
) -> Result:
    """Runs FILE.pte and compares it with MODEL in eager PyTorch. If they differ, it finds where."""
    from ptekit.exir_ext.pte.files import PteFile
    from ptekit.frontend import verification
    from ptekit.frontend.records.reader import Records

    # A bad file shows before the model is downloaded.
    for_task = Records(PteFile.open(program)).task is not None
    calibration = source.read_calibration(for_task=for_task)
    loaded = source.load_model(for_task=for_task)
    result = verification.verify(
        program,
        loaded.source,
        loaded.example_inputs,
        loaded.dynamic_shapes,
        method=method,
        data=data,
        rtol=rtol,
        atol=atol,
        target=target,
        calibration=calibration,
    )
    return Result(result.as_dict(), str(result), result.error)
