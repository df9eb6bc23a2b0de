"""`ptekit tune`."""

from __future__ import annotations

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.commands.model_flags import MODEL_HELP, ModelFlags
from ptekit.frontend.commands.request_flags import (
    RequestFlags,
    check_options,
    parse_request,
    takes_request_flags,
    with_model,
)
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.files import check_outputs, require_free, write_atomically
from ptekit.frontend.json_text import json_text

if TYPE_CHECKING:
    from ptekit.frontend.tuning.tuning import Problems


@click.command(epilog=MODEL_HELP)
@takes_request_flags
@click.option("-o", "--output", type=Path, metavar="tuning.json", help="The table to write.")
@click.option(
    "--budget",
    type=click.FloatRange(min=1),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="For timing.",
)
@click.option(
    "--write-candidates", "folder", type=Path, metavar="DIR", help="Only write the programs to time."
)
@click.option(
    "--times", type=Path, metavar="FILE|DIR", help="With such a DIR as MODEL: JSON or ETDumps from a device."
)
@prints_result
def tune(
    source: ModelFlags,
    flags: RequestFlags,
    output: Path | None,
    budget: float,
    folder: Path | None,
    times: Path | None,
) -> Result:
    """Times the variants of MODEL's convolutions, matmuls and attention, for `--option tuning=FILE`.

    Give it the flags of the export. MODEL may also be a folder that --write-candidates wrote.
    """
    request = parse_request(source, flags)
    has_candidates = Path(source.model).is_dir()
    if bool(output) == bool(folder):
        raise UsageError("give either -o for the table, or --write-candidates")
    if (has_candidates and folder) or (times and not has_candidates):
        raise UsageError("--write-candidates takes a model, and --times takes the folder that it wrote")
    if folder:
        return _write_candidates(source, request, folder)
    assert output
    check_outputs([output], [*source.paths, *filter(None, [times])])

    from ptekit.frontend.tuning import tuning

    if has_candidates:
        outcome = tuning.tune_from(Path(source.model), times, budget)
    else:
        backend = _tuned_backend(request)
        # This fails before the model is loaded if nothing here can time the backend.
        tuning.runtime_to_time(backend)
        outcome = tuning.tune_here(
            _problems(source, request, backend), backend, request.options or {}, budget
        )
    write_atomically(output, json_text(outcome.as_dict(), indent=1).encode())
    return Result(outcome.as_dict(), f"{outcome.text()}\nwrote {output}")


def _write_candidates(source: ModelFlags, request: ExportRequest, folder: Path) -> Result:
    require_free(folder)

    from ptekit.frontend.tuning.tuning import export_candidates

    backend = _tuned_backend(request)
    problems = _problems(source, request, backend)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}") from error
    warnings = export_candidates(problems, backend, request.options or {}, folder)
    lines = [f"wrote the candidates of {counted(len(problems), 'problem')} to {folder}"]
    lines += [f"warning: {warning}" for warning in warnings]
    return Result({"folder": folder, "problems": len(problems), "warnings": warnings}, "\n".join(lines))


def _tuned_backend(request: ExportRequest) -> str:
    """Checks the request's options, and returns the first of its backends that takes a tuning table."""
    tunable = [
        name
        for name in request.backends
        if any(option.name == "tuning" for option in fields(load_backend(name).options))
    ]
    if not tunable:
        raise UsageError(f"{' and '.join(request.backends)} has no variants to tune")
    check_options(request)
    return tunable[0]


def _problems(source: ModelFlags, request: ExportRequest, backend: str) -> Problems:
    from ptekit.frontend.export.entry_points import lower
    from ptekit.frontend.tuning.candidates import find_problems

    loaded = with_model(request, source)

    def export(added_options: Any) -> object:
        return lower(**vars(replace(loaded, options={**(loaded.options or {}), **added_options})))

    problems = find_problems(backend, export)
    if not problems:
        raise UsageError(
            f"{source.model} has nothing to tune: "
            "only convolutions, matmuls and attention of fixed sizes and float weights have several variants"
        )
    return problems
