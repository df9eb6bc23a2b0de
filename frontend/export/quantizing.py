"""The step of an export that quantizes weights and calibrates backends."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import Channel, record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.decompose import decompose_if_opaque
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.findings import ChosenPrecisions
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.exir_ext.quantization.compress import QuantizationResult, quantize_methods
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.frontend.export.auto.search import quantize_within_loss
from ptekit.frontend.export.stages import Pipeline
from ptekit.frontend.export.traced import TracedModel
from ptekit.frontend.records.quantization import QuantizationRecord

# It is sent the quantized methods, and the digest of their weights.
record_quantized: Channel[[Mapping[str, ExportedProgram], str]] = Channel()

_NO_INT8_CALLS = (
    "activations stay in floats: no run of layers has int8 kernels for its shapes, and saves more than "
    "quantizing its input and dequantizing its result would cost"
)

Methods = Mapping[str, ExportedProgram]
# The inputs of each calibration call, by method.
Samples = Mapping[str, Any]


def set_precisions(
    methods: Methods, traced: TracedModel, pipeline: Pipeline, report: Report
) -> tuple[Pipeline, dict[str, bytes]]:
    """Changes the methods in place, for the first of ptekit's backends.

    Returns the pipeline with any options that `auto` has chosen, and named data for the file.
    """
    recipe = traced.recipe
    calibration = traced.calibration
    backends = pipeline.backends
    if not backends:
        if recipe is not None or calibration is not None:
            raise UsageError("quantize and calibration need one of ptekit's backends")
        return pipeline, {}
    first = backends[0]
    samples: Samples = {} if calibration is None else samples_by_method(calibration, methods)
    records = {}
    if recipe is not None:
        if recipe.scheme == "auto":
            _transform(methods, first)
            outcome = quantize_within_loss(methods, first, recipe, samples, traced.objective)
            pipeline = pipeline.replacing(first, outcome.stage)
            first = outcome.stage
            recipe = outcome.recipe
            compression = outcome.result
            samples = {**samples, **outcome.samples}
            _report_precision(outcome.findings, report)
            _record_stages(methods)
        else:
            compression = quantize(methods, first, recipe, samples)
        _report_weights(compression, report)
        if recipe.activations == "int8" and not compression.has_int8_calls:
            report.warnings.append(_NO_INT8_CALLS)
        records = _record(first, recipe, bool(samples), compression).as_named_data()
        record_quantized(methods, compression.digest)
    elif calibration is not None or first.options.needs_calibration:
        _transform(methods, first)

    was_used = _calibrate(methods, first, samples, report)
    if calibration is not None and recipe is None and not was_used:
        raise UsageError("calibration is for quantize, or for an option such as force_fp16: give one of them")
    # A backend that needs calibration and has none makes do with the methods' example inputs.
    for stage in pipeline.backends:
        for name, program in methods.items():
            has_samples = stage is first and samples.get(name)
            if stage.options.needs_calibration and not has_samples:
                report.warnings += stage.backend.calibrate(program, stage.options, []) or []
    return pipeline, records


def quantize(
    methods: Methods, stage: ConfiguredBackend, recipe: Recipe, samples: Samples
) -> QuantizationResult:
    """Quantizes in place. The backend's transforms come first, so that what they fold in is rounded too."""
    _transform(methods, stage)
    compression = quantize_methods(
        methods, recipe, stage.backend.encodings, samples, stage.backend.int8_costs
    )
    _record_stages(methods)
    return compression


def _record_stages(methods: Methods) -> None:
    for name, program in methods.items():
        record_stage(f"{name}-quantized", program)


def _transform(methods: Methods, stage: ConfiguredBackend) -> None:
    for program in methods.values():
        decompose_if_opaque(program)
        assign_debug_handles(program.graph)
        pin_listed(program.graph, stage.options)
        apply_transforms(program, stage.backend.transforms)


def _report_weights(compression: QuantizationResult, report: Report) -> None:
    report.weights += compression.weights
    if all(weight.encoding == "float32" for weight in compression.weights):
        cause = "no layer has a float weight that could be"
        if report.precision and report.precision.layers:
            cause = "no weight gains by it within max_loss"
        report.warnings.append(f"nothing was quantized: {cause}")


def _report_precision(chosen: ChosenPrecisions, report: Report) -> None:
    report.precision = chosen
    if (chosen.top_1_disagreement or 0) > chosen.max_loss:
        report.warnings.append(
            f"{chosen.top_1_disagreement:.1%} of the held-out inputs change between nearly tied classes, "
            "which `verify --on` counts as a loss: a smaller max_loss makes that rarer"
        )


def _record(
    stage: ConfiguredBackend, recipe: Recipe, is_calibrated: bool, compression: QuantizationResult
) -> QuantizationRecord:
    return QuantizationRecord(
        backend=stage.backend.name,
        lists={option.name: getattr(stage.options, option.name) for option in fields(Options)},
        recipe=recipe.as_json(),
        is_calibrated=is_calibrated,
        digest=compression.digest,
    )


def _calibrate(methods: Methods, stage: ConfiguredBackend, samples: Samples, report: Report) -> bool:
    """Gives the backend each method's samples, and says whether it had any use for them."""
    outcomes = [
        stage.backend.calibrate(methods[name], stage.options, calls)
        for name, calls in samples.items()
        if calls
    ]
    for warnings in outcomes:
        report.warnings += warnings or ()
    unfitted = [name for name, calls in samples.items() if not calls]
    report.warnings += [f"no calibration call fits the method {name}" for name in unfitted]
    return any(warnings is not None for warnings in outcomes)
