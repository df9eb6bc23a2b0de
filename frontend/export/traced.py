"""The first step of an export: the request's model as an ExportedProgram for each method."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram

from ptekit.exir_ext.decoder_style import DECODE, PREFILL
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.programs import read_lazy_weights
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.frontend.export import react_native
from ptekit.frontend.export.auto.objective import Objective, model_objective, task_objective
from ptekit.frontend.export.checkpoint_weights import keep_integers
from ptekit.frontend.export.manifest.tasks import describe_task
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.export.stages import Pipeline
from ptekit.frontend.export.tasks import trace_method, trace_task
from ptekit.frontend.export.tracing.methods import exported_methods
from ptekit.frontend.records import preprocessing
from ptekit.frontend.records.manifest import storage
from ptekit.frontend.sources.models.descriptions import Description
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import REACT_NATIVE, load_task
from ptekit.frontend.tasks.base.request import TaskRequest


@dataclass(frozen=True)
class TracedModel:
    """A model's methods, with all else that the request or its task wants in and beside the file."""

    methods: dict[str, ExportedProgram]
    constant_methods: Mapping[str, Any] | None
    recipe: Recipe | None
    calibration: Any
    # The named data to store in the program.
    records: Mapping[str, bytes]
    # The files to save beside the program, by the suffix of their names.
    companions: Mapping[str, bytes] = field(default_factory=dict)
    # Programs of their own to save beside it, also by suffix. They run on the CPU, and are not quantized.
    companion_programs: Mapping[str, ExportedProgram] = field(default_factory=dict)
    # The loss that `quantize="auto"` limits.
    objective: Objective = field(default_factory=Objective)
    # What the manifest says of the model. Without this, there is no manifest.
    description: Description | None = None
    # The report's lines on what became of a published checkpoint.
    checkpoint: Sequence[str] = ()
    # Whether `forward` is a decoder that is to have `prefill` and `decode` beside it.
    has_decode_method: bool = False


def trace_request(request: ExportRequest, pipeline: Pipeline, warnings: list[str]) -> TracedModel:
    """Traces the model. It adds to `warnings` whatever the programs will do otherwise than the model."""
    records = preprocessing.as_named_data(request.preprocessing, request.labels)
    if request.image_size is not None and not (request.task and load_task(request.task).has_image_size):
        raise UsageError("an image size is for a task on photos alone: without a task, give --input")
    if request.task is not None:
        traced = _trace_for_task(request, request.task, pipeline, warnings)
    else:
        task_settings = (request.context, request.runner, request.tokenizer, request.processor, request.dtype)
        has_task_settings = any(setting is not None for setting in task_settings)
        if has_task_settings or isinstance(request.model, str | os.PathLike):
            raise UsageError(
                "a model by its name, a context, a runner, a dtype, a processor and a tokenizer "
                "are for a task: give one"
            )
        methods = exported_methods(request.model, request.example_inputs, request.dynamic_shapes, warnings)
        traced = TracedModel(methods, request.constant_methods, pipeline.recipe, request.calibration, records)
        traced = replace(traced, description=request.description)
        if request.quantize == "auto":
            traced = replace(traced, objective=model_objective(request.model, request.labels))
    names = {*traced.methods, *((PREFILL, DECODE) if traced.has_decode_method else ())}
    if repeated := sorted(names & (traced.constant_methods or {}).keys()):
        raise UsageError(f"{repeated[0]!r} names both a method and a constant method")
    return _with_room_for_manifest(traced) if traced.description else traced


def _with_room_for_manifest(traced: TracedModel) -> TracedModel:
    """Adds the constant method for the manifest, which stays empty until the program has been emitted."""
    constant_methods = traced.constant_methods or {}
    if storage.METHOD in (*constant_methods, *traced.methods):
        raise UsageError(f"{storage.METHOD!r} is the method that gives the manifest: choose another name")
    return replace(traced, constant_methods={**constant_methods, storage.METHOD: ""})


def _trace_for_task(
    request: ExportRequest,
    task: str,
    pipeline: Pipeline,
    warnings: list[str],
) -> TracedModel:
    if request.example_inputs is not None or request.dynamic_shapes is not None:
        raise UsageError("a task has inputs and shapes of its own: give neither")
    source = request.model
    if not isinstance(source, TaskModel):
        source = TaskModel(source, request.tokenizer)
    if request.processor is not None:
        source = replace(source, given_processor=request.processor)
    if request.dtype:
        source = replace(source, dtype=request.dtype)
    traced = trace_task(
        TaskRequest(
            task,
            source,
            request.context,
            request.quantize,
            request.calibration,
            runner=request.runner,
            image_size=request.image_size,
            decoder_style=pipeline.decoder_style,
        )
    )
    prepared = traced.prepared
    checkpoint = keep_integers(traced.programs.values(), source, request.quantize)
    records = preprocessing.as_named_data(
        request.preprocessing or prepared.preprocessing, request.labels or prepared.labels
    )
    warnings += prepared.warnings
    recipe = pipeline.recipe
    if recipe is None:
        read_lazy_weights(traced.programs.values())
    if recipe and prepared.record.is_self_calibrated:
        # Random tokens are good for choosing scales, and not for correcting one weight by another.
        recipe = replace(recipe, error_feedback=False)
    methods = exported_methods(traced.programs, None, None, warnings)
    constant_methods = dict(prepared.constant_methods)
    companions = source.tokenizer_files() if prepared.record.has_tokenizer else {}
    if request.runner == REACT_NATIVE:
        constant_methods |= react_native.schema_method(methods)
        if prepared.record.settings.get("has_chat_template"):
            companions |= react_native.chat_files(source.tokenizer)
    return TracedModel(
        methods=methods,
        constant_methods={**constant_methods, **(request.constant_methods or {})},
        recipe=recipe,
        calibration=prepared.calibration,
        records={**records, **prepared.record.as_named_data()},
        companions=companions,
        companion_programs={suffix: trace_method(each) for suffix, each in prepared.companions.items()},
        objective=task_objective(prepared.record) if request.quantize == "auto" else Objective(),
        description=describe_task(source, prepared),
        checkpoint=checkpoint,
        has_decode_method=prepared.has_decode_method,
    )
