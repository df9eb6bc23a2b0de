"""`ptekit export`, and its dry run, `ptekit explain`."""

from __future__ import annotations

import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.commands.model_flags import MODEL_HELP, ModelFlags
from ptekit.frontend.commands.request_flags import (
    RequestFlags,
    check_options,
    parse_request,
    takes_request_flags,
    with_model,
)
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.files import check_outputs, data_path

if TYPE_CHECKING:
    from ptekit.exir_ext.partition import Report
    from ptekit.frontend.verification.sample_calls import SampleCollector


@click.command(epilog=MODEL_HELP)
@takes_request_flags
@click.option("-o", "--output", required=True, type=Path, metavar="OUT.pte", help="The file to write.")
@click.option(
    "--samples", type=Path, metavar="OUT.ptd", help="Also write the example inputs and eager's outputs."
)
@click.option("--verify", "verifies", is_flag=True, help="Then run the file, and compare it with eager.")
@prints_result
def export(
    source: ModelFlags, flags: RequestFlags, output: Path, samples: Path | None, verifies: bool
) -> Result:
    """Lowers MODEL and writes the program."""
    start = time.perf_counter()
    request = parse_request(source, flags)
    inputs = [*source.paths, *map(Path, request.kernel_files)]
    weights = data_path(output) if request.weights_file else None
    check_outputs([output, weights, samples], inputs)
    check_options(request)

    from ptekit.frontend.export.lowering import lower_request
    from ptekit.frontend.export.overwriting import (
        check_holds_manifest,
        check_holds_weights,
        check_samples_spare_weights,
    )

    if weights:
        check_holds_weights(output, weights)
    if samples:
        check_samples_spare_weights(output, samples)
    request = with_model(request, source)
    if request.task or request.description:
        check_holds_manifest(output)
    collector = _sample_collector(request) if samples else None
    with collector.watching() if collector else nullcontext():
        lowered = lower_request(request)
    report = lowered.report
    if source.random_weights:
        report.warnings.append("the weights are random")
    if failure := _failure_to_delegate(request, report):
        return Result(report.as_dict(), str(report), failure)
    if report.data_bytes:
        check_outputs([data_path(output), samples], inputs)
    announce(f"writing {output}")
    beside = {samples: collector.samples_file(lowered)} if samples and collector else {}
    files = [str(path) for path in lowered.save(output, beside=beside)]

    seconds = time.perf_counter() - start
    result = Result(
        {"files": files, **report.as_dict(), "seconds": round(seconds, 2)},
        f"wrote {', '.join(files)}\n{report}\ntime            {seconds:.1f} s",
    )
    return _with_verification(result, output, request) if verifies else result


@click.command(epilog=MODEL_HELP)
@takes_request_flags
@prints_result
def explain(source: ModelFlags, flags: RequestFlags) -> Result:
    """Shows what of MODEL would run where, and why. It compiles nothing, and writes no program."""
    request = parse_request(source, flags)
    check_options(request)

    from ptekit.frontend.export.lowering import explain_request

    report = explain_request(with_model(request, source))
    failure = _failure_to_delegate(request, report)
    if report.obstacle:
        failure = PtekitError(f"the export would fail: {report.obstacle}")
    return Result(report.as_dict(), report.text(detailed=True), failure)


def _failure_to_delegate(request: ExportRequest, report: Report) -> PtekitError | None:
    """Returns the error of `--require-full`, which is shown after the report and not in its place."""
    try:
        if request.require_full:
            report.require_full()
    except PtekitError as error:
        return error
    return None


def _sample_collector(request: ExportRequest) -> SampleCollector:
    from ptekit.frontend.verification.sample_calls import SampleCollector

    return SampleCollector(request)


def _with_verification(exported: Result, program: Path, request: ExportRequest) -> Result:
    from ptekit.frontend.verification import verify

    try:
        verification = verify(
            program,
            request.model,
            request.example_inputs,
            request.dynamic_shapes,
            calibration=request.calibration,
        )
    except PtekitError as error:
        return Result(exported.data, exported.text, error)
    return Result(
        {**exported.data, "verification": verification.as_dict()},
        f"{exported.text}\n{verification}",
        verification.error,
    )
