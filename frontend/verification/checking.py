"""Drives a verification: it picks the calls, runs them on both sides, and compares the results."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.exir_ext.program.trial_shapes import Shapes, trial_shapes
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.eager.running import copied
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import require_tolerances
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.export.tracing.lock import one_at_a_time
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.models.loading import LoadedModel
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.verification.calls import requested_shapes
from ptekit.frontend.verification.comparing import Comparator, declared_approximations
from ptekit.frontend.verification.findings import Trial, Verification
from ptekit.frontend.verification.gate import check_limit, measure_on
from ptekit.frontend.verification.locating import locate_divergence
from ptekit.frontend.verification.manifests import manifest_mismatch
from ptekit.frontend.verification.methods import MethodUnderTest
from ptekit.frontend.verification.natural import NATURAL, natural_calls
from ptekit.frontend.verification.planning import plan_calls, scripted_calls
from ptekit.frontend.verification.quantized_reference import QuantizedReference, quantized_references
from ptekit.frontend.verification.reference_model import ReferenceCall
from ptekit.frontend.verification.subject import Subject
from ptekit.frontend.verification.tasks import affordable_calls, affordable_together, trace_task_again


@one_at_a_time
def verify(
    path: str | os.PathLike[str],
    model: torch.nn.Module
    | ExportedProgram
    | Mapping[str, ExportedProgram]
    | str
    | os.PathLike[str]
    | TaskModel
    | LoadedModel,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    *,
    method: str | None = None,
    data: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    target: str | os.PathLike[str] | None = None,
    calibration: Any = None,
    on: Any = None,
    max_loss: float | None = None,
) -> Verification:
    """Runs a program and compares it with eager. A mismatch or a crash is in the result, and is not raised.

    Args:
        path: The `.pte` file. It is executed, so it must be one that you trust.
        model: The model that the file was exported from, as for `lower`. It is left unchanged. No task
            needs to be given, since the file records its own.
        example_inputs: The example inputs, as for `lower`.
        dynamic_shapes: The dynamic sizes, as for `lower`. The ends of these ranges are tried, besides the
            sizes that the file records.
        method: The one method to check. By default, each method that the model has is checked.
        data: The `.ptd` file, if it is not beside the program.
        rtol: The error allowed, relative to eager's largest output. By default it is measured on the model.
        atol: An absolute error that is allowed in addition.
        target: A device that the file must fit, as for `inspect`. The runtime is told its name and limits.
        calibration: The calibration data that `lower` quantized with, if any. Without it, a calibrated file
            is checked with a loose tolerance.
        on: Your own data, on which to measure the file's loss against the model's own library. It is a
            file or a folder, or a list of those, of texts, or of each call's tensors.
        max_loss: The most loss on that data that passes. It takes the place of the comparison on ptekit's
            own inputs, unless `rtol` or `atol` is given too.
    """
    require_tolerances(rtol or 0, atol)
    check_limit(max_loss, has_data=on is not None)
    inspection = inspect(path, target=target)
    source: Any = model
    loaded = model if isinstance(model, LoadedModel) else LoadedModel(source, example_inputs, dynamic_shapes)
    record = Records(PteFile.open(path)).task
    if record is None and isinstance(model, str | os.PathLike):
        raise UsageError(f"{path} was not exported for a task, so give the model itself, and not its name")
    subject = Subject(inspection, record, loaded, data=data, method=method, calibration=calibration)

    with Runner.of(subject.methods, inspection.target) as runner:
        result = Verification(
            runner=runner.description, rtol=rtol or 0, atol=atol, basis="", notes=inspection.delegate_problems
        )
        # The data comes first, so that a mistake in it shows early.
        if on is not None:
            measure_on(subject, on, max_loss, runner, result)
        if max_loss is None or rtol is not None or atol:
            _compare(subject, runner, result, rtol=rtol)
    if inspection.misfits:
        result.failure = f"it does not fit {inspection.target}: {inspection.misfits[0]}"
    mismatch = manifest_mismatch(subject.path, data, result.unchecked)
    if mismatch and result.passed:
        result.failure = mismatch
    elif mismatch:
        result.notes.append(mismatch)
    result.unchecked = list(dict.fromkeys(result.unchecked))
    return result


def _compare(subject: Subject, runner: Runner, result: Verification, *, rtol: float | None) -> None:
    """Compares each method with eager on ptekit's own inputs, and adds the trials to `result`."""
    task = trace_task_again(subject.path, subject.model.source, subject.calibration)
    methods, left_out = subject.pair_methods(task)
    result.unchecked += left_out
    model: Any = subject.model.source
    calibration = subject.calibration
    natural = {}
    if task and subject.record:
        model = task.programs
        calibration = task.prepared.calibration
        natural = natural_calls(
            subject.path, subject.record, task.prepared, result.unchecked, is_brief=runner.is_simulated
        )

    shapes = [_shapes_to_try(tested, subject.model.dynamic_shapes, result) for tested in methods]
    quantized = quantized_references(methods, shapes, model, calibration, result.unchecked)
    for tested, method_shapes in zip(methods, shapes, strict=True):
        calls = _reference_calls(tested, method_shapes, runner, result.unchecked)
        if tested.name in natural:
            script = affordable_together(natural[tested.name], tested.model, runner, result.unchecked)
            calls += scripted_calls(tested.model, script)
        if tested.name in quantized:
            _check_quantized_method(tested, quantized[tested.name], calls, runner, result, rtol=rtol)
        else:
            _check_method(tested, calls, runner, result, rtol=rtol)


def _shapes_to_try(tested: MethodUnderTest, dynamic_shapes: Any, result: Verification) -> list[Shapes]:
    """Returns the shapes that the file records, and those that the model or `dynamic_shapes` allows."""
    shapes = Records(tested.file).trial_shapes(tested.method)
    if isinstance(tested.source, ExportedProgram):
        shapes += trial_shapes(tested.source)
    elif tested.source and dynamic_shapes:
        shapes += requested_shapes(tested.source, tested.example, dynamic_shapes)
    if not shapes and any(value.is_dynamic for value in tested.method.inputs):
        result.notes.append(
            "the file does not say which sizes are dynamic: give their ranges to try lower ones"
        )
    return shapes


def _reference_calls(
    tested: MethodUnderTest, shapes: list[Shapes], runner: Runner, unchecked: list[str]
) -> list[ReferenceCall]:
    """Returns the calls to check, with eager's results. A task may bring calls of its own."""
    if tested.task_reference and tested.task_reference.calls:
        script = affordable_calls(tested.task_reference, tested.model, runner, unchecked)
        return scripted_calls(tested.model, script)
    return plan_calls(tested, shapes, runner, unchecked)


def _check_quantized_method(
    tested: MethodUnderTest,
    quantized: QuantizedReference,
    calls: list[ReferenceCall],
    runner: Runner,
    result: Verification,
    *,
    rtol: float | None,
) -> None:
    """Checks a method against its own quantized weights, or failing that loosely against the float model."""
    if quantized.lacks_activation_ranges:
        calls = calls[:1]
        result.unchecked.append("any input but the example, since it may be beyond the calibrated ranges")
    quantized_calls, loss = quantized.repeat(calls)
    if quantized.matches_file:
        result.quantization = max(loss, result.quantization or loss, key=lambda loss: loss.error)
        _check_method(quantized.tested, quantized_calls, runner, result, rtol=rtol)
    elif rtol is None:
        least = tolerances.UNKNOWN_WEIGHTS
        if quantized.lacks_activation_ranges:
            least = tolerances.UNKNOWN_ACTIVATION_RANGES
        loose_rtol = _to_two_digits(max(tolerances.UNKNOWN_WEIGHTS_FACTOR * loss.error, least))
        _check_method(tested, calls, runner, result, rtol=loose_rtol, basis="for quantization")
    else:
        _check_method(tested, calls, runner, result, rtol=rtol)


def _check_method(
    tested: MethodUnderTest,
    calls: list[ReferenceCall],
    runner: Runner,
    result: Verification,
    *,
    rtol: float | None,
    basis: str | None = None,
) -> None:
    """Makes the calls on the file, and adds what they show to `result`. `basis` is the reason for `rtol`."""
    approximations = declared_approximations(tested.method)
    comparator = Comparator(tested.model, calls, tested.plan, approximations, rtol=rtol, atol=result.atol)
    inputs = [tree_leaves(copied(call.inputs)) for call in calls]
    try:
        outputs = runner.run_in_turn(tested.path, tested.data, tested.with_methods(inputs))
    except RuntimeFailure as failure:
        result.failure = result.failure or str(failure)
        outputs = []
    trials = [comparator.compare(number, returned) for number, returned in enumerate(outputs)]

    # The result shows the loosest tolerance of any method.
    allowed = max([comparator.tolerance.rtol, *(trial.allowed for trial in trials)])
    if allowed >= result.rtol:
        result.rtol = _to_two_digits(allowed) if rtol is None else rtol
        result.basis = basis or comparator.basis
    if rtol is None:
        _note_uninformative_trials(tested.name, trials, result.unchecked)

    first_failed = next((number for number, trial in enumerate(trials) if trial.mismatch), None)
    if first_failed is not None and result.passed:
        locate_divergence(tested, runner, comparator, first_failed, result)
    result.trials += [trial for trial in trials if trial.values != NATURAL]
    result.natural_trials += [trial for trial in trials if trial.values == NATURAL]


def _note_uninformative_trials(method: str, trials: list[Trial], unchecked: list[str]) -> None:
    count = sum(trial.allowed > tolerances.UNINFORMATIVE for trial in trials)
    if count:
        unchecked.append(
            f"{counted(count, 'call')} of {method} closely, since rounding alone moves their results far"
        )


def _to_two_digits(number: float) -> float:
    return float(f"{number:.2g}")
