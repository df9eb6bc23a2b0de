"""The step of an export that quantizes weights and calibrates backends."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import Channel, record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.decompose import decompose_if_opaque
from ptekit.exir_ext.graph.programs import read_lazy_weights
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.findings import ChosenPrecisions
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.exir_ext.quantization.compress import QuantizationResult, check_quantizable, quantize_methods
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
# The backend that each method is quantized for.
Stages = Mapping[str, ConfiguredBackend]


def set_precisions(
    methods: Methods, traced: TracedModel, pipeline: Pipeline, report: Report
) -> tuple[Pipeline, dict[str, bytes]]:
    """Changes each method in place, for the first of ptekit's backends that it has.

    Returns the pipeline with any options that `auto` has chosen, and named data for the file.
    """
    recipe = traced.recipe
    calibration = traced.calibration
    firsts = _first_backends(methods, pipeline)
    if len(firsts) < len(methods) and (recipe is not None or calibration is not None):
        raise UsageError("quantize and calibration need one of ptekit's backends")
    samples: Samples = {} if calibration is None else samples_by_method(calibration, methods)
    records = {}
    if recipe is not None:
        if recipe.scheme == "auto":
            (first, _), *others = _by_backend(methods, firsts)
            if others:
                raise UsageError(
                    "quantize=auto chooses for one backend: give all methods the same first backend, "
                    "or choose int8, int4 or fp16"
                )
            _transform(methods, first)
            outcome = quantize_within_loss(methods, first, recipe, samples, traced.objective)
            pipeline = pipeline.replacing(first, outcome.stage)
            firsts = _first_backends(methods, pipeline)
            recipe = outcome.recipe
            compression = outcome.result
            samples = {**samples, **outcome.samples}
            _report_precision(outcome.findings, report)
            _record_stages(methods)
        else:
            compression = quantize(methods, firsts, recipe, samples)
        _report_weights(compression, report)
        if recipe.activations == "int8" and not compression.has_int8_calls:
            report.warnings.append(_NO_INT8_CALLS)
        records = _record(firsts, recipe, bool(samples), compression).as_named_data()
        record_quantized(methods, compression.digest)
    else:
        for name, first in firsts.items():
            if calibration is not None or first.options.needs_calibration:
                _transform({name: methods[name]}, first)

    was_used = _calibrate(methods, firsts, samples, report)
    if calibration is not None and recipe is None and not was_used:
        raise UsageError("calibration is for quantize, or for an option such as force_fp16: give one of them")
    # A backend that needs calibration and has none makes do with the methods' example inputs.
    for name, program in methods.items():
        for stage in pipeline.backends_of(name):
            has_samples = stage is firsts[name] and samples.get(name)
            if stage.options.needs_calibration and not has_samples:
                report.warnings += stage.backend.calibrate(program, stage.options, []) or []
    return pipeline, records


def quantize(methods: Methods, stages: Stages, recipe: Recipe, samples: Samples) -> QuantizationResult:
    """Quantizes in place. A backend's transforms come first, so that what they fold in is rounded too."""
    groups = _by_backend(methods, stages)
    for stage, group in groups:
        _transform(group, stage)
    check_quantizable(methods, recipe)
    results = [
        quantize_methods(group, recipe, stage.backend.encodings, samples, stage.backend.int8_costs)
        for stage, group in groups
    ]
    # A backend may read a weight's memory directly.
    read_lazy_weights(methods.values())
    _record_stages(methods)
    return QuantizationResult(
        weights=list(dict.fromkeys(weight for result in results for weight in result.weights)),
        digest=",".join(result.digest for result in results),
        has_int8_calls=any(result.has_int8_calls for result in results),
    )


def _first_backends(methods: Methods, pipeline: Pipeline) -> Stages:
    return {name: backends[0] for name in methods if (backends := pipeline.backends_of(name))}


def _by_backend(methods: Methods, stages: Stages) -> list[tuple[ConfiguredBackend, Methods]]:
    """Groups the methods that have one backend, since only those can share a quantized weight."""
    groups: list[tuple[ConfiguredBackend, Methods]] = []
    for stage in map(stages.__getitem__, methods):
        if all(stage != earlier for earlier, _ in groups):
            groups.append((stage, {name: methods[name] for name in methods if stages[name] == stage}))
    return groups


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
    stages: Stages, recipe: Recipe, is_calibrated: bool, compression: QuantizationResult
) -> QuantizationRecord:
    stage = next(iter(stages.values()))
    names = {method: each.backend.name for method, each in stages.items()}
    return QuantizationRecord(
        backend=stage.backend.name,
        lists={option.name: getattr(stage.options, option.name) for option in fields(Options)},
        recipe=recipe.as_json(),
        is_calibrated=is_calibrated,
        digest=compression.digest,
        other_backends={method: name for method, name in names.items() if name != stage.backend.name},
    )


def _calibrate(methods: Methods, stages: Stages, samples: Samples, report: Report) -> bool:
    """Gives each method's backend its samples, and says whether one had any use for them."""
    outcomes = [
        stages[name].backend.calibrate(methods[name], stages[name].options, calls)
        for name, calls in samples.items()
        if calls
    ]
    for warnings in outcomes:
        report.warnings += warnings or ()
    unfitted = [name for name, calls in samples.items() if not calls]
    report.warnings += [f"no calibration call fits the method {name}" for name in unfitted]
    return any(warnings is not None for warnings in outcomes)
