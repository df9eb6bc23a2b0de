"""After a mismatch, looks for the operator that is to blame."""

from dataclasses import replace
from typing import Any

import torch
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
from ptekit.frontend.verification.findings import Verification
from ptekit.frontend.verification.judging import Judge
from ptekit.frontend.verification.subjects import Subject


def locate(subject: Subject, runner: Runner, judge: Judge, failed: int, result: Verification) -> None:
    """`failed` is the number of the first call that went wrong."""
    announce("looking for the first operator that diverges")
    try:
        with state_restored(subject.oracle.module):
            for earlier in judge.calls[:failed]:
                subject.oracle.call(earlier.inputs)
            _locate(subject, runner, judge, failed, result)
    except PtekitError as error:
        result.notes.append(f"cannot tell which operator diverges: {error}")


def _locate(subject: Subject, runner: Runner, judge: Judge, failed: int, result: Verification) -> None:
    calls = [tree_leaves(copied(call.inputs)) for call in judge.calls[: failed + 1]]
    program = _functional(subject.source, judge.calls[failed].inputs)
    tolerance = replace(judge.tolerance, rtol=result.rtol, by_slice=False)
    if runner.can_interpret:
        computed: list[Any] = []
        replay = runner.interpret(subject.path, subject.data, subject.method.name, calls)
        for _ in range(failed):
            next(replay)
        with record_value.listening(lambda value: computed.append(copied(value))):
            outputs = next(replay)
        if judge.trial(failed, outputs).mismatch:
            result.divergence = divergence.by_values(program, calls[-1], computed, tolerance)
            return
        result.notes.append("ptekit's interpreter gives eager's answers, so the runtime is at fault")

    def run(files: Any) -> list[Any]:
        return runner.run(files[0], next(iter(files[1:]), None), "forward", calls[-1:])[0]

    result.divergence = divergence.by_bisection(program, calls[-1], _partitioners(subject), run, tolerance)
    if not result.divergence:
        result.notes.append(
            "lowered afresh, the model is right. Is the file from another, or from other weights?"
        )


def _functional(source: Any, inputs: Inputs) -> ExportedProgram:
    try:
        is_exported = isinstance(source, ExportedProgram)
        program = copy_program(source if is_exported else torch.export.export(source, *copied(inputs)))
        functionalize(program)
    except Exception as error:
        raise PtekitError("torch.export cannot trace the model") from error
    return program


def _partitioners(subject: Subject) -> list[SharedPartitioner]:
    """With the options that the file records."""
    partitioners = []
    for name, delegate in {delegate.id: delegate for delegate in subject.plan.delegates}.items():
        if not (backend := backend_for(name)):
            raise PtekitError(f"{name} is not one of ptekit's backends")
        partitioners.append(
            SharedPartitioner.of(backend, backend.options.from_compile_specs(delegate.compile_specs))
        )
    return partitioners
