"""Decides whether a backend is right on one case: exports it, runs it, and compares it with eager PyTorch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.errors import PtekitError, UsageError, unknown_name
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.graph.evaluation import stateful_function
from ptekit.exir_ext.graph.operators import aten_op
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.payload_facts import INT8_ARITHMETIC
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.exir_ext.pte.checks import check_at
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.frontend.conformance.cases import Arguments, Case
from ptekit.frontend.conformance.exporting import Export, export
from ptekit.frontend.conformance.outcomes import Fault, refused, skipped, wrong
from ptekit.frontend.conformance.settings import RUNNERS, Settings
from ptekit.frontend.eager.running import copied, state_restored
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import Tolerance, require_tolerances
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.export.stages import Pipeline
from ptekit.frontend.inspection import Inspection, inspect
from ptekit.frontend.verification.comparing import Comparator, declared_approximations
from ptekit.frontend.verification.reference_model import ReferenceCall, ReferenceModel

# A case is skipped if a simulator would take longer than this over its calls.
_MOST_SIMULATED_SECONDS = 60


class Checker:
    """Checks cases in this process. Making one checks the settings."""

    def __init__(self, settings: Settings) -> None:
        require_tolerances(settings.rtol or 0)
        self.settings = settings
        (stage,) = Pipeline.of(settings.request(torch.nn.Identity())).backends
        self.backend = stage.backend
        self.options = stage.options
        self._runner = self._choose_runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._runner:
            self._runner.close()

    @property
    def runs_on(self) -> str:
        """Says what runs the programs."""
        if self._runner is None:
            return "nothing, since the backend has no run_payload, and no runtime here"
        if self._runner.interprets or self.settings.runner == "payload":
            return "the backend's run_payload, in ptekit's interpreter"
        return self._runner.description

    def check(self, case: Case) -> str:
        """Raises NotRight unless the case is right. Returns how much of it was delegated."""
        program = case.trace()
        exported = export(program, case.calls, self.settings)
        report = exported.lowered.report
        if exported.quantized:
            self._check_transforms(case, program)
        # A program that stays on the CPU is run too, since the backend's transforms have had a hand in it.
        if report.partitions or self._runner:
            self.compare(case, exported)
        if not report.partitions:
            raise refused(_why_nothing_is_delegated(report))
        delegated = sum(sum(partition.operators.values()) for partition in report.partitions)
        on_cpu = f", {len(report.cpu_operators)} on the CPU" if report.cpu_operators else ""
        return f"{counted(delegated, 'operator')} delegated{on_cpu}"

    def compare(self, case: Case, exported: Export) -> None:
        """Runs an exported case, and compares it with the model, or with its quantized program."""
        module = exported.quantized.module(check_guards=False) if exported.quantized else case.model
        reference = ReferenceModel(module, module)
        calls = _reference_calls(reference, case.calls)
        with ScratchFolder() as folder:
            path = folder / "case.pte"
            exported.lowered.save(path)
            inspection = inspect(path)
            (plan,) = PteFile.open(path).program.execution_plan
            outputs = self._run(inspection, reference, calls)
        approximations = _approximations(inspection, exported.quantized)
        comparator = Comparator(reference, calls, plan, approximations, rtol=self.settings.rtol, atol=0)
        trials = [comparator.compare(number, returned) for number, returned in enumerate(outputs)]
        for number, trial in enumerate(trials, start=1):
            if trial.mismatch:
                raise wrong(Fault.MISMATCH, f"{trial.mismatch}, in call {number} on {trial.inputs}")
        allowed = min(trial.allowed for trial in trials)
        if (
            self.settings.rtol is None
            and inspection.method().delegates
            and allowed > tolerances.UNINFORMATIVE
        ):
            raise skipped(f"it matches, but rounding alone would allow an error of {allowed:.0%}")

    def _choose_runner(self) -> Runner | None:
        choice = self.settings.runner
        name = self.backend.name
        if choice is not None and choice not in RUNNERS:
            raise unknown_name("runner", choice, RUNNERS)
        if choice == "payload" and not self.backend.run_payload:
            raise UsageError(f"the {name} backend has no run_payload")
        has_runtime = self.backend.find_runtime() is not None
        if choice == "runtime" and not has_runtime:
            raise UsageError(f"there is no runtime for the {name} backend here")
        return Runner([self.backend.delegate_id]) if has_runtime or self.backend.run_payload else None

    def _run(
        self, inspection: Inspection, reference: ReferenceModel, calls: Sequence[ReferenceCall]
    ) -> list[list[Any]]:
        runner = self._runner
        if runner is None:
            raise skipped("it exports, and nothing here can run it")
        interprets = self.settings.runner == "payload"
        if runner.is_simulated and not interprets:
            seconds = sum(runner.seconds_for(reference.work(call.inputs)) for call in calls)
            if seconds > _MOST_SIMULATED_SECONDS:
                raise skipped(f"it exports, and would take the simulator some {seconds:.0f} s")
        run = runner.interpret if interprets else runner.run
        inputs = [tree_leaves(copied(call.inputs)) for call in calls]
        try:
            return list(run(Path(inspection.file), data_file(inspection, None), "forward", inputs))
        except PtekitError as error:
            instruction = error.instruction if isinstance(error, CallRejected) else None
            if check := check_at(inspection.method().checks, instruction):
                raise refused(
                    f"the file refuses a call, since it requires that {check.requirement}"
                ) from None
            raise wrong(Fault.RUN, str(error)) from error

    def _check_transforms(self, case: Case, program: ExportedProgram) -> None:
        """Compares the backend's transforms with eager, since a quantized reference shares their faults."""
        transformed = stateful_function(apply_transforms(functional_copy(program), self.backend.transforms))
        tolerance = Tolerance(max(tolerances.FLOAT32, self.settings.rtol or 0), tolerances.SLICE_FLOOR)
        for call in _reference_calls(ReferenceModel(case.model, case.model), case.calls):
            with torch.no_grad():
                outputs = transformed(*tree_leaves(copied(call.inputs)))
            if not tolerance.agree(outputs, call.outputs):
                raise wrong(
                    Fault.MISMATCH, "the backend's transforms change the results, before quantization"
                )


def assert_conforms(
    model: torch.nn.Module,
    calls: Sequence[Arguments],
    *,
    backend: str,
    options: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    runner: str | None = None,
    rtol: float | None = None,
) -> None:
    """Checks one model as `ptekit conformance` checks a case, and raises an AssertionError if not right.

    The backend must take some of the model. The work is done in this process, so a debugger can follow it.

    Args:
        model: A module in eval mode. It is left unchanged.
        calls: A tuple of arguments for each call. The calls are made in order on one loaded program. An axis
            is dynamic if its size differs among them.
        backend: The backend's name.
        options: The backend's options, as for `lower`.
        quantize: The quantization scheme, as for `lower`. The calls are the calibration.
        runner: "runtime" or "payload". By default it is the runtime, if there is one here.
        rtol: The error allowed, relative to eager's largest output. By default it is measured on the model.
    """
    if not isinstance(calls, Sequence) or not calls or not all(isinstance(call, tuple) for call in calls):
        raise UsageError("calls must be a list with a tuple of arguments for each call, as in [(x,)]")
    ranks = {tuple(leaf.dim() for leaf in tree_leaves(call) if torch.is_tensor(leaf)) for call in calls}
    if len(ranks) > 1:
        raise UsageError("every call must have the same number of tensors, with the same ranks")
    with Checker(Settings(backend, options or {}, quantize, runner, rtol)) as checker:
        checker.check(Case(model, calls))


def _reference_calls(reference: ReferenceModel, calls: Sequence[Arguments]) -> list[ReferenceCall]:
    try:
        with state_restored(reference.module):
            return [reference.call((arguments, {})) for arguments in calls]
    except UsageError as error:
        raise skipped(str(error)) from error


def _approximations(inspection: Inspection, quantized: ExportedProgram | None) -> dict[str, float]:
    """Returns the approximations that the delegates declare, and that of integer kernels if they may run."""
    approximations = declared_approximations(inspection.method())
    if quantized and any(aten_op(node) is round_to_grid for node in quantized.graph.nodes):
        approximations.setdefault(INT8_ARITHMETIC, tolerances.BY_PRECISION["int8"])
    return approximations


def _why_nothing_is_delegated(report: Report) -> str:
    if not report.cpu_operators:
        return "it has nothing to delegate"
    first = report.cpu_operators[0]
    return f"{first.operator}: {first.reason}"
