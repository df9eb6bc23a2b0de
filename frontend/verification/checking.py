"""The steps of a verification."""

import copy
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce, record_value
from ptekit.exir_ext.errors import PtekitError, UsageError, unknown_name
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.program import trial_shapes
from ptekit.exir_ext.program.runtime import RuntimeFailure
from ptekit.exir_ext.pte.files import PteFile, read_data_file
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection import Inspection, inspect
from ptekit.frontend.inspection.findings import Method
from ptekit.frontend.tracing import (
    as_module,
    buffers_restored,
    check_evaluating,
    describe_inputs,
    run_eagerly,
)
from ptekit.frontend.verification import divergence
from ptekit.frontend.verification.calls import Inputs, list_calls, shapes_from_model
from ptekit.frontend.verification.comparison import Tolerance, default_rtol
from ptekit.frontend.verification.findings import Trial, Verification
from ptekit.frontend.verification.runner import Runner


def verify(
    path: str | os.PathLike[str],
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    *,
    method: str | None = None,
    data: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
) -> Verification:
    """Runs a program and compares it with eager. A mismatch or a crash is in the result, and is not raised.

    Args:
        path: the `.pte`. It is executed, so it must be one that you trust.
        model: what it was exported from. It is left as it is.
        example_inputs: as for `lower`.
        dynamic_shapes: as for `lower`. Needed only for a dynamic program that `lower` did not write.
        method: by default the only one, or `forward`.
        data: the `.ptd`, if it is not beside the program.
        rtol: the error allowed, over eager's largest output. By default it follows dtypes and approximations.
        atol: an absolute error that is allowed on top.
    """
    if not all(0 <= limit < math.inf for limit in (rtol or 0, atol)):
        raise UsageError("a tolerance must be a finite number, 0 or more")
    found = inspect(path)
    check = _Check(Path(path), _data_file(found, data), _method(found, method), model, example_inputs)
    shapes = trial_shapes.stored_in(check.file, check.method.name, len(check.method.inputs))
    notes = []
    if not shapes and any(value.is_dynamic for value in check.method.inputs):
        shapes = shapes_from_model(model, example_inputs, dynamic_shapes)
        notes += (
            []
            if shapes
            else ["the file does not say which sizes are dynamic: give their ranges to try lower ones"]
        )
    calls, expected = check.run_eagerly(shapes, notes)

    approximations = {
        name: error
        for each in check.method.delegates
        if each.facts
        for name, error in each.facts.approximations.items()
    }
    tensors = filter(torch.is_tensor, tree_leaves([calls, expected, list(check.module.parameters())]))
    rtol, basis = (
        default_rtol((tensor.dtype for tensor in tensors), approximations)
        if rtol is None
        else (rtol, "as given")
    )
    with Runner([delegate.id for delegate in check.method.delegates]) as runner:
        result = Verification(runner.description, rtol, atol, basis, notes=notes + found.problems)
        check.compare(runner, calls, expected, result)
    return result


class _Check:
    def __init__(
        self, path: Path, data: Path | None, method: Method, model: Any, example_inputs: Any
    ) -> None:
        self.path, self.data, self.method, self.file = path, data, method, PteFile.open(path)
        self.model = model
        self.module, self.example = as_module(model, example_inputs)
        check_evaluating(self.module)

    def run_eagerly(
        self, shapes: list[trial_shapes.Shapes], notes: list[str]
    ) -> tuple[list[Inputs], list[list[Any]]]:
        """The calls to make, and their results. There are two at least if state must carry over."""
        announce("running the model in eager PyTorch")
        calls, expected = [], []
        pending = list_calls(self.example, self.method, shapes)
        before = [buffer.clone() for buffer in self.module.buffers()]
        with buffers_restored(self.module):
            for number, inputs in enumerate(pending):
                try:
                    expected.append(self._eager(inputs))
                    calls.append(inputs)
                except UsageError as error:
                    if not number:
                        raise
                    notes.append(f"skipped, since {error}")
                if len(pending) == 1 and not all(map(torch.equal, before, self.module.buffers())):
                    pending.append(inputs)
        return calls, expected

    def compare(
        self, runner: Runner, calls: list[Inputs], expected: list[list[Any]], result: Verification
    ) -> None:
        announce(f"running on {runner.description}")
        tolerance = Tolerance(result.rtol, result.atol)
        try:
            outputs = runner.run(self.path, self.data, self.method.name, list(map(tree_leaves, calls)))
        except RuntimeFailure as failure:
            result.failure = str(failure)
            return
        result.trials = [
            Trial(describe_inputs(inputs), *tolerance.compare_all(actual, wanted))
            for inputs, actual, wanted in zip(calls, outputs, expected, strict=True)
        ]
        if (
            failed := next((number for number, trial in enumerate(result.trials) if trial.mismatch), None)
        ) is None:
            return
        announce("looking for the first operator that diverges")
        try:
            with buffers_restored(self.module):
                self._locate(runner, calls[: failed + 1], expected[failed], tolerance, result)
        except PtekitError as error:
            result.notes.append(f"cannot tell which operator diverges: {error}")

    def _locate(
        self,
        runner: Runner,
        calls: list[Inputs],
        expected: list[Any],
        tolerance: Tolerance,
        result: Verification,
    ) -> None:
        """The last of `calls` is the one that failed."""
        for earlier in calls[:-1]:
            self._eager(earlier)
        program, inputs = self._functional(calls[-1]), tree_leaves(calls[-1])
        if runner.can_interpret:
            computed: list[Any] = []
            replay = runner.interpret(self.path, self.data, self.method.name, list(map(tree_leaves, calls)))
            for _ in calls[:-1]:
                next(replay)
            with record_value.listening(
                lambda value: computed.append(value.clone() if torch.is_tensor(value) else value)
            ):
                outputs = next(replay)
            if tolerance.compare_all(outputs, expected)[1]:
                result.divergence = divergence.by_values(program, inputs, computed, tolerance)
                return
            result.notes.append("ptekit's interpreter gives eager's answers, so the runtime is at fault")

        def run(files: Any) -> list[Any]:
            return runner.run(files[0], next(iter(files[1:]), None), "forward", [inputs])[0]

        result.divergence = divergence.by_bisection(program, inputs, self._partitioners(), run, tolerance)
        if not result.divergence:
            result.notes.append(
                "lowered afresh, the model is right. Is the file from another, or from other weights?"
            )

    def _eager(self, inputs: Inputs) -> list[Any]:
        # The model may write to its inputs, and return its state.
        outputs = tree_leaves(run_eagerly(self.module, *copy.deepcopy(inputs)))
        return [output.clone() if torch.is_tensor(output) else output for output in outputs]

    def _functional(self, inputs: Inputs) -> ExportedProgram:
        try:
            is_exported = isinstance(self.model, ExportedProgram)
            program = copy_program(self.model if is_exported else torch.export.export(self.model, *inputs))
            functionalize(program)
        except Exception as error:
            raise PtekitError("torch.export cannot trace the model") from error
        return program

    def _partitioners(self) -> list[SharedPartitioner]:
        """With the options that the file records."""
        plan = next(plan for plan in self.file.program.execution_plan if plan.name == self.method.name)
        partitioners = []
        for name, delegate in {delegate.id: delegate for delegate in plan.delegates}.items():
            if not (backend := backend_for(name)):
                raise PtekitError(f"{name} is not one of ptekit's backends")
            partitioners.append(
                SharedPartitioner.of(backend, backend.options.from_compile_specs(delegate.compile_specs))
            )
        return partitioners


def _method(found: Inspection, name: str | None) -> Method:
    methods = {method.name: method for method in found.methods}
    if name is None:
        name = next(iter(methods)) if len(methods) == 1 else "forward"
    if name not in methods:
        raise unknown_name("method", name, methods)
    return methods[name]


def _data_file(found: Inspection, given: str | os.PathLike[str] | None) -> Path | None:
    needed = found.external_data
    if given is None and needed.missing:
        beside = data_path(Path(found.file))
        if not beside.exists():
            raise UsageError(
                f"{found.file} needs its weights, and there is no {beside}: name their file with --data"
            )
        given = beside
    if given is None:
        if len(needed.files) > 1:
            raise UsageError(
                f"{found.file} has its weights in several files, and the runtime's Python API takes one"
            )
        return next(map(Path, needed.files), None)
    if lacking := set(needed.keys) - read_data_file(Path(given)).keys():
        raise UsageError(
            f"{given} lacks {len(lacking)} of the weights of {found.file}: is it from another export?"
        )
    return Path(given)
