from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.commands.flags import (
    MODEL_HELP,
    lowering_flags,
    model_flags,
    read_calibration,
    read_model,
    read_options,
)
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.files import check_outputs, data_path

if TYPE_CHECKING:
    from ptekit.exir_ext.partition import Report

_FOR_FULL: dict[bool, dict[str, str]] = {False: {}, True: {"keep_small_partitions": "true"}}


@click.command(epilog=MODEL_HELP)
@model_flags
@click.option("-o", "--output", required=True, type=Path, metavar="OUT.pte", help="The file to write.")
@lowering_flags
@click.option(
    "--samples", type=Path, metavar="OUT.ptd", help="Also write the example inputs and eager's outputs."
)
@click.option("--dump", type=Path, metavar="DIR", help="Also write the graph after each stage, as text.")
@click.option("--verify", "verifies", is_flag=True, help="Then run the file, and compare it with eager.")
@prints_result
def export(
    model: str,
    inputs: Sequence[str],
    random_weights: bool,
    dtype: str | None,
    calibrate: Path | None,
    tokenizer: str | None,
    output: Path,
    backends: Sequence[str],
    options: Sequence[str],
    io: str,
    yamls: Sequence[Path],
    quantize: str | None,
    task: str | None,
    context: int | None,
    require_full: bool,
    samples: Path | None,
    dump: Path | None,
    verifies: bool,
) -> Result:
    """Lowers MODEL and writes the program."""
    start = time.perf_counter()
    sources = [Path(model), Path(model.rpartition(":")[0]), *yamls, *filter(None, [calibrate])]
    check_outputs([output, samples], sources)
    settings = read_options(options, backends, quantize) | _FOR_FULL[require_full]

    from ptekit.frontend.lowering import lower
    from ptekit.frontend.sampling import Sampler

    calibration = read_calibration(calibrate, for_task=task is not None)
    loaded = read_model(model, inputs, random_weights, dtype, for_task=task is not None, tokenizer=tokenizer)
    sampler = Sampler(loaded)
    with sampler.watching() if samples else nullcontext():
        lowered = lower(
            loaded.source,
            loaded.example_inputs,
            backends,
            settings,
            loaded.dynamic_shapes,
            io,
            kernel_yaml=yamls,
            dump=dump,
            quantize=quantize,
            calibration=calibration,
            task=task,
            context=context,
            preprocessing=loaded.card.preprocessing,
            labels=loaded.card.labels,
        )
    report = lowered.report
    if random_weights:
        report.warnings.append("the weights are random")
    if require_full and (failure := _not_full(report)):
        return Result(report.as_dict(), str(report), failure)
    if report.data_bytes:
        check_outputs([data_path(output), samples], sources)
    announce(f"writing {output}")
    beside = {samples: sampler.samples_file(lowered)} if samples else {}
    files = [str(path) for path in lowered.save(output, beside=beside)]

    seconds = time.perf_counter() - start
    data: dict[str, Any] = {"files": files, **report.as_dict(), "seconds": round(seconds, 2)}
    text = f"wrote {', '.join(files)}\n{report}\ntime            {seconds:.1f} s"
    if not verifies:
        return Result(data, text)
    from ptekit.frontend.verification import verify

    try:
        verification = verify(
            output, loaded.source, loaded.example_inputs, loaded.dynamic_shapes, calibration=calibration
        )
    except PtekitError as error:
        return Result(data, text, error)
    return Result(
        {**data, "verification": verification.as_dict()}, f"{text}\n{verification}", verification.error
    )


@click.command(epilog=MODEL_HELP)
@model_flags
@lowering_flags
@prints_result
def explain(
    model: str,
    inputs: Sequence[str],
    random_weights: bool,
    dtype: str | None,
    calibrate: Path | None,
    tokenizer: str | None,
    backends: Sequence[str],
    options: Sequence[str],
    io: str,
    yamls: Sequence[Path],
    quantize: str | None,
    task: str | None,
    context: int | None,
    require_full: bool,
) -> Result:
    """Shows what of MODEL would run where, and why. It compiles and writes nothing."""
    settings = read_options(options, backends, quantize) | _FOR_FULL[require_full]

    from ptekit.frontend import lowering

    calibration = read_calibration(calibrate, for_task=task is not None)
    loaded = read_model(model, inputs, random_weights, dtype, for_task=task is not None, tokenizer=tokenizer)
    report = lowering.explain(
        loaded.source,
        loaded.example_inputs,
        backends,
        settings,
        loaded.dynamic_shapes,
        io,
        kernel_yaml=yamls,
        quantize=quantize,
        calibration=calibration,
        task=task,
        context=context,
    )
    failure = PtekitError(f"the export would fail: {report.obstacle}") if report.obstacle else None
    return Result(
        report.as_dict(), report.text(detailed=True), failure or (_not_full(report) if require_full else None)
    )


def _not_full(report: Report) -> PtekitError | None:
    try:
        report.require_full()
    except PtekitError as error:
        return error
    return None
