from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wording import counted
from ptekit.frontend.commands.flags import (
    MODEL_HELP,
    lowering_flags,
    model_flags,
    read_calibration,
    read_model,
    read_options,
)
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.files import check_outputs, require_free, write_atomically
from ptekit.frontend.json_text import json_text


@click.command(epilog=MODEL_HELP)
@model_flags
@lowering_flags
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
    model: str, output: Path | None, budget: float, folder: Path | None, times: Path | None, **export: Any
) -> Result:
    """Times the equal forms of MODEL's convolutions, products and attention, for `--option tuning=FILE`.

    Give it the flags of the export. MODEL may also be a folder that --write-candidates wrote.
    """
    if bool(output) == bool(folder):
        raise UsageError("give either -o for the table, or --write-candidates")
    if (Path(model).is_dir() and folder) or (times and not Path(model).is_dir()):
        raise UsageError("--write-candidates takes a model, and --times takes the folder that it wrote")
    if folder:
        require_free(folder)
    check_outputs([output], [Path(model), Path(model.rpartition(":")[0]), *filter(None, [times])])

    from ptekit.frontend.tuning import tuning

    if Path(model).is_dir():
        outcome = tuning.tune_from(Path(model), times, budget)
    else:
        backend, settings = (
            _tuned_backend(export["backends"]),
            read_options(export["options"], export["backends"], export["quantize"]),
        )
        if not folder:
            tuning.runtime_to_time(backend)
        problems = _problems(model, backend, settings, **export)
        if folder:
            _make_folder(folder)
            warnings = tuning.export_candidates(problems, backend, settings, folder)
            lines = [
                f"wrote the candidates of {counted(len(problems), 'problem')} to {folder}",
                *(f"warning: {each}" for each in warnings),
            ]
            return Result(
                {"folder": folder, "problems": len(problems), "warnings": warnings}, "\n".join(lines)
            )
        outcome = tuning.tune_here(problems, backend, settings, budget)
    assert output
    write_atomically(output, json_text(outcome.as_dict(), indent=1).encode())
    return Result(outcome.as_dict(), f"{outcome.text()}\nwrote {output}")


def _tuned_backend(names: Sequence[str]) -> str:
    for name in names:
        if any(option.name == "tuning" for option in fields(load_backend(name).options)):
            return name
    raise UsageError(f"{' and '.join(names)} has no forms to tune")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}") from error


def _problems(model: str, backend: str, settings: dict[str, str], **flags: Any) -> Any:
    from ptekit.frontend.lowering import lower
    from ptekit.frontend.tuning.candidates import find_problems

    for_task = flags["task"] is not None
    calibration = read_calibration(flags["calibrate"], for_task=for_task)
    loaded = read_model(
        model,
        flags["inputs"],
        flags["random_weights"],
        flags["dtype"],
        for_task=for_task,
        tokenizer=flags["tokenizer"],
    )
    problems = find_problems(
        backend,
        lambda added: lower(
            loaded.source,
            loaded.example_inputs,
            flags["backends"],
            {**settings, **added},
            loaded.dynamic_shapes,
            flags["io"],
            kernel_yaml=flags["yamls"],
            require_full=flags["require_full"],
            calibration=calibration,
            **{name: flags[name] for name in ("quantize", "task", "context")},
        ),
    )
    if not problems:
        raise UsageError(
            f"{model} has nothing to tune: "
            "only convolutions, products and attention of fixed sizes and float weights have several forms"
        )
    return problems
