"""The accuracy gate, which measures a file's loss on the user's own data."""

import math
from contextlib import ExitStack
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.frontend.eager.running import state_restored
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.sources.models.conventions import conventions_of
from ptekit.frontend.verification.accuracy import measure_accuracy
from ptekit.frontend.verification.findings import Verification
from ptekit.frontend.verification.methods import MethodUnderTest
from ptekit.frontend.verification.model_cases import model_evaluation
from ptekit.frontend.verification.subject import Subject
from ptekit.frontend.verification.task_cases import task_evaluation


def check_limit(max_loss: float | None, *, has_data: bool) -> None:
    if max_loss is None:
        return
    if not has_data:
        raise UsageError("--max-loss limits the loss on your own data: give that with --on")
    if not (isinstance(max_loss, int | float) and 0 <= max_loss < math.inf):
        raise UsageError(f"--max-loss must be a finite number, 0 or more, not {max_loss!r}")


def measure_on(
    subject: Subject, on: Any, max_loss: float | None, runner: Runner, result: Verification
) -> None:
    """Adds the file's accuracy on the user's data to `result`."""
    with ExitStack() as stack:
        if subject.record:
            evaluation = task_evaluation(subject, subject.record, on, runner)
        else:
            tested = _only_method(subject, result.unchecked)
            conventions = conventions_of(tested.source, subject.model.card)
            evaluation = model_evaluation(tested, conventions, on, runner, result.notes)
            stack.enter_context(state_restored(tested.model.module))
        try:
            result.accuracy = measure_accuracy(evaluation, max_loss)
        except RuntimeFailure as failure:
            result.failure = str(failure)
    if skipped := evaluation.dataset.skipped:
        result.unchecked.append(f"{counted(len(skipped), 'file')} of another kind, such as {skipped[0]}")


def _only_method(subject: Subject, unchecked: list[str]) -> MethodUnderTest:
    methods, left_out = subject.pair_methods()
    if len(methods) > 1:
        names = ", ".join(tested.name for tested in methods)
        raise UsageError(f"the data is for one method: choose among {names} with --method")
    unchecked += left_out
    return methods[0]
