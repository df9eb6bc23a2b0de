"""`ptekit verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from ptekit.frontend.commands.model_flags import MODEL_HELP, ModelFlags, takes_model_flags
from ptekit.frontend.commands.result import Result, prints_result


@click.command(epilog=MODEL_HELP)
@click.argument("program", type=Path, metavar="FILE.pte")
@takes_model_flags
@click.option(
    "--on",
    type=Path,
    multiple=True,
    metavar="DATA",
    help="Measure the loss on your own data: a text file with one input a line, photos, recordings, "
    "a folder of those, or a .npy, .npz or samples file. It may repeat.",
)
@click.option(
    "--max-loss",
    type=float,
    metavar="X",
    help="Fail above this mean loss on DATA: 1 - top-1 agreement, 1 - cosine, "
    "KL divergence or word error rate.",
)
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
    on: Sequence[Path],
    max_loss: float | None,
    method: str | None,
    data: Path | None,
    rtol: float | None,
    atol: float,
    target: str | None,
) -> Result:
    """Runs FILE.pte and compares it with MODEL in eager PyTorch. If they differ, it finds where.

    With --on, it measures what the file loses on your own data, and shows the worst inputs.
    """
    from ptekit.exir_ext.pte.files import PteFile
    from ptekit.frontend import verification
    from ptekit.frontend.records.reader import Records
    from ptekit.frontend.sources.inputs.datasets import require_exists
    from ptekit.frontend.verification.gate import check_limit

    # A bad flag or file shows before the model is downloaded.
    check_limit(max_loss, has_data=bool(on))
    for path in on:
        require_exists(path)
    for_task = Records(PteFile.open(program)).task is not None
    loaded, calibration = source.load_with_calibration(for_task=for_task)
    result = verification.verify(
        program,
        loaded,
        method=method,
        data=data,
        rtol=rtol,
        atol=atol,
        target=target,
        calibration=calibration,
        on=on or None,
        max_loss=max_loss,
    )
    return Result(result.as_dict(), str(result), result.error)
