"""Prepares and traces a transformers model again, in the way that a file's task did."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.export.checkpoint_weights import keep_integers
from ptekit.frontend.export.tasks import TracedTask, trace_task
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.sources.models.tokenizer import NoTokenizer
from ptekit.frontend.tasks.base.prepared import Reference, TestCall
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.vocabulary import Vocabulary
from ptekit.frontend.tasks.vision_language.prompts import Prompter
from ptekit.frontend.verification.reference_model import ReferenceModel

_SIMULATOR_SECONDS_FOR_A_CALL = 20


def trace_task_again(path: str | os.PathLike[str], model: Any, calibration: Any) -> TracedTask | None:
    """Returns the model as the file's task prepares it, or None for a file with no task."""
    records = Records(PteFile.open(path))
    if records.task is None:
        return None
    request = recorded_request(records.task, model, calibration)
    if records.quantization and records.quantization.recipe.get("scheme") == "auto":
        # A task may cut its calibration text otherwise for this scheme.
        request = replace(request, quantize="auto")
    try:
        traced = trace_task(request)
    except NoTokenizer:
        if "processor" not in records.task.settings:
            raise
        # The model was given its processor at export, and the file's copy is the only one at hand.
        processor = Prompter.recorded(Vocabulary(Path(path), records.task), records.task).processor
        request = replace(request, source=replace(request.source, given_processor=processor))
        traced = trace_task(request)
    if records.quantization:
        # The programs are quantized again, and the quantizer must see the same weights as at export.
        keep_integers(traced.programs.values(), request.source, records.quantization.recipe.get("scheme"))
    return traced


def recorded_request(record: TaskRecord, model: Any, calibration: Any) -> TaskRequest:
    """Returns the request that the file's task was given at export."""
    source = model if isinstance(model, TaskModel) else TaskModel(model)
    # A damaged record may name something that is not a dtype, which TaskModel then refuses.
    dtype: Any = getattr(torch, str(record.settings.get("dtype", "float32")), None)
    return TaskRequest(
        record.task,
        replace(source, dtype=dtype),
        record.context or None,
        quantize="int4" if record.is_self_calibrated else None,
        calibration=calibration,
        wants_tokenizer=False,
        runner=record.runner,
        recorded=record,
        decoder_style=DecoderStyle(keeps_rings=bool(record.settings.get("has_rings"))),
    )


def affordable_calls(
    reference: Reference, model: ReferenceModel, runner: Runner, unchecked: list[str]
) -> list[TestCall]:
    """Returns a task's calls without those that a simulator would take too long over.

    The first call is always kept, and so are all calls that depend on each other.
    """
    if not (runner.is_simulated and reference.has_independent_calls):
        return list(reference.calls)
    kept = [reference.calls[0]]
    for call in reference.calls[1:]:
        seconds = runner.seconds_for(model.work((call.inputs, {})))
        if seconds <= _SIMULATOR_SECONDS_FOR_A_CALL:
            kept.append(call)
        else:
            unchecked.append(
                f"the method when {call.purpose}, which would take the simulator about {seconds:.0f} s"
            )
    return kept


def affordable_together(
    calls: list[TestCall], model: ReferenceModel, runner: Runner, unchecked: list[str]
) -> list[TestCall]:
    """Returns calls that depend on each other, or none if a simulator would take too long over the first."""
    if runner.is_simulated:
        seconds = runner.seconds_for(model.work((calls[0].inputs, {})))
        if seconds > _SIMULATOR_SECONDS_FOR_A_CALL:
            unchecked.append(
                f"{calls[0].purpose}, which would take the simulator about {seconds:.0f} s a call"
            )
            return []
    return calls
