"""The steps of a verification."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.program import trial_shapes
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.exir_ext.wording import counted
from ptekit.frontend.eager.running import copied
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import require_tolerances
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.export.tracing.lock import one_at_a_time
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.verification.calls import asked_shapes
from ptekit.frontend.verification.findings import Verification
from ptekit.frontend.verification.judging import Judge
from ptekit.frontend.verification.locating import locate
from ptekit.frontend.verification.planning import plan_calls, scripted_calls
from ptekit.frontend.verification.quantized_reference import Twin, quantized_twins
from ptekit.frontend.verification.subjects import Subject, find_subjects
from ptekit.frontend.verification.tasks import affordable_calls, trace_task_again


@one_at_a_time
def verify(
    path: str | os.PathLike[str],
    model: torch.nn.Module
    | ExportedProgram
    | Mapping[str, ExportedProgram]
    | str
    | os.PathLike[str]
    | TaskModel,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    *,
    method: str | None = None,
    data: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    target: str | os.PathLike[str] | None = None,
    calibration: Any = None,
) -> Verification:
    """Runs a program and compares it with eager. A mismatch or a crash is in the result, and is not raised.

    Args:
        path: the `.pte`. It is executed, so it must be one that you trust.
        model: what it was exported from, as for `lower`. It is left as it is. A file knows its own task.
        example_inputs: as for `lower`.
        dynamic_shapes: as for `lower`. The ends of its ranges are tried, besides the sizes in the file.
        method: the one to check. By default, each that the model has.
        data: the `.ptd`, if it is not beside the program.
        rtol: the error allowed, over eager's largest output. By default it is measured on the model.
        atol: an absolute error that is allowed on top.
        target: a device that the file must fit, as for `inspect`. The runtime is told its name and limits.
        calibration: that of `lower`, if it quantized with any. Without it such a file is held loosely.
    """
    require_tolerances(rtol or 0, atol)
    found = inspect(path, target=target)
    if task := trace_task_again(path, model, calibration):
        model = task.programs
        calibration = task.prepared.calibration
        # The rest return the task's constants.
        found = replace(found, methods=[each for each in found.methods if each.inputs])
    subjects, unchecked = find_subjects(found, model, example_inputs, method, data)
    if task:
        subjects = [each.following(task.prepared.methods[each.method.name].reference) for each in subjects]
    delegate_ids = [delegate.id for subject in subjects for delegate in subject.method.delegates]
    with Runner(delegate_ids, found.target) as runner:
        result = Verification(
            runner.description, rtol or 0, atol, "", notes=found.delegate_problems, unchecked=unchecked
        )
        shapes = [_shapes(subject, dynamic_shapes, result) for subject in subjects]
        twins = quantized_twins(subjects, shapes, model, calibration, result.unchecked)
        for subject, own_shapes in zip(subjects, shapes, strict=True):
            _check(subject, twins.get(subject.method.name), runner, own_shapes, rtol, result)
    if found.misfits:
        result.failure = f"it does not fit {found.target}: {found.misfits[0]}"
    result.unchecked = list(dict.fromkeys(result.unchecked))
    return result


def _shapes(subject: Subject, dynamic_shapes: Any, result: Verification) -> list[trial_shapes.Shapes]:
    method = subject.method
    shapes = Records(subject.file).trial_shapes(method)
    if isinstance(subject.source, ExportedProgram):
        shapes += trial_shapes.trial_shapes(subject.source)
    elif subject.source and dynamic_shapes:
        shapes += asked_shapes(subject.source, subject.example, dynamic_shapes)
    if not shapes and any(value.is_dynamic for value in method.inputs):
        result.notes.append(
            "the file does not say which sizes are dynamic: give their ranges to try lower ones"
        )
    return shapes


def _check(
    subject: Subject,
    twin: Twin | None,
    runner: Runner,
    shapes: list[trial_shapes.Shapes],
    rtol: float | None,
    result: Verification,
) -> None:
    method, oracle = subject.method, subject.oracle
    if subject.reference and subject.reference.calls:
        calls = scripted_calls(oracle, affordable_calls(subject.reference, oracle, runner, result.unchecked))
    else:
        calls = plan_calls(oracle, subject.example, method, shapes, runner, result.unchecked)
    basis = None
    if twin and twin.lacks_ranges:
        calls = calls[:1]
        result.unchecked.append("any input but the example, since it may be beyond the calibrated ranges")
    if twin:
        own_calls, loss = twin.repeat(calls)
        if twin.is_the_files:
            subject, oracle, calls = twin.subject, twin.subject.oracle, own_calls
            result.quantization = max(loss, result.quantization or loss, key=lambda each: each.error)
        elif rtol is None:
            least = tolerances.UNKNOWN_ACTIVATION_RANGES if twin.lacks_ranges else tolerances.UNKNOWN_WEIGHTS
            rtol, basis = (
                float(f"{max(tolerances.UNKNOWN_WEIGHTS_FACTOR * loss.error, least):.2g}"),
                "for quantization",
            )
    facts = filter(None, (delegate.facts for delegate in method.delegates))
    approximations = {name: error for each in facts for name, error in each.approximations.items()}
    judge = Judge(oracle, calls, subject.plan, approximations, rtol=rtol, atol=result.atol)
    try:
        outputs = runner.run(
            subject.path, subject.data, method.name, [tree_leaves(copied(call.inputs)) for call in calls]
        )
    except RuntimeFailure as failure:
        result.failure, outputs = result.failure or str(failure), []
    trials = [judge.trial(number, returned) for number, returned in enumerate(outputs)]
    allowed = max([judge.tolerance.rtol, *(trial.allowed for trial in trials)])
    if allowed >= result.rtol:
        result.rtol, result.basis = float(f"{allowed:.2g}") if rtol is None else rtol, basis or judge.basis
    if vague := sum(trial.allowed > tolerances.UNINFORMATIVE for trial in trials) * (rtol is None):
        cause = "since rounding alone moves their results far"
        result.unchecked.append(f"{counted(vague, 'call')} of {method.name} closely, {cause}")
    failed = next((number for number, trial in enumerate(trials) if trial.mismatch), None)
    if failed is not None and result.passed:
        locate(subject, runner, judge, failed, result)
    result.trials += trials
