"""Looks for the operator that caused a mismatch, on the interpreter if possible and else by bisection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce, record_value
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.eager.running import Inputs, copied, state_restored
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.verification import divergence
from ptekit.frontend.verification.comparing import Comparator
from ptekit.frontend.verification.findings import Verification
from ptekit.frontend.verification.methods import MethodUnderTest


def locate_divergence(
    tested: MethodUnderTest, runner: Runner, comparator: Comparator, failed: int, result: Verification
) -> None:
    """Adds the first wrong operator to `result`, or a note on why it could not be found.

    `failed` is the number of the first call that went wrong.
    """
    announce("looking for the first operator that diverges")
    try:
        with state_restored(tested.model.module):
            # The earlier calls bring the model's state to where the failed call found it.
            for earlier in comparator.calls[:failed]:
                tested.model.call(earlier.inputs)
            _locate(tested, runner, comparator, failed, result)
    except PtekitError as error:
        result.notes.append(f"cannot tell which operator diverges: {error}")


def _locate(
    tested: MethodUnderTest, runner: Runner, comparator: Comparator, failed: int, result: Verification
) -> None:
    calls = [tree_leaves(copied(call.inputs)) for call in comparator.calls[: failed + 1]]
    failed_inputs = calls[-1]
    program = _functional_program(tested.source, comparator.calls[failed].inputs)
    tolerance = replace(comparator.tolerance, rtol=result.rtol, by_slice=False)
    if runner.can_interpret:
        computed: list[Any] = []
        replay = runner.interpret(tested.path, tested.data, tested.name, calls)
        for _ in range(failed):
            next(replay)
        with record_value.listening(lambda value: computed.append(copied(value))):
            outputs = next(replay)
        if comparator.compare(failed, outputs).mismatch:
            result.divergence = divergence.by_values(program, failed_inputs, computed, tolerance)
            return
        result.notes.append("ptekit's interpreter gives eager's answers, so the runtime is at fault")

    def run(files: Sequence[Path]) -> list[Any]:
        data = files[1] if len(files) > 1 else None
        return runner.run(files[0], data, "forward", [failed_inputs])[0]

    partitioners = _recorded_partitioners(tested.plan)
    result.divergence = divergence.by_bisection(program, failed_inputs, partitioners, run, tolerance)
    if not result.divergence:
        result.notes.append(
            "lowered afresh, the model is right. Is the file from another, or from other weights?"
        )


def _functional_program(source: Any, inputs: Inputs) -> ExportedProgram:
    try:
        if not isinstance(source, ExportedProgram):
            source = torch.export.export(source, *copied(inputs))
        program = copy_program(source)
        functionalize(program)
    except Exception as error:
        raise PtekitError("torch.export cannot trace the model") from error
    return program


def _recorded_partitioners(plan: schema.ExecutionPlan) -> list[SharedPartitioner]:
    """Returns a partitioner for each backend of a method, with the options that the file records."""
    delegates_by_id = {delegate.id: delegate for delegate in plan.delegates}
    partitioners = []
    for delegate_id, delegate in delegates_by_id.items():
        if not (backend := backend_for(delegate_id)):
            raise PtekitError(f"{delegate_id} is not one of ptekit's backends")
        options = backend.options.from_compile_specs(delegate.compile_specs)
        partitioners.append(SharedPartitioner.of(backend, options))
    return partitioners
