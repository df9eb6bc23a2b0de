"""Runs programs to time them. Two take turns until it is clear which is faster."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.running import RuntimeRequest
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.timing import is_settled, ratio
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.calls import read_calls
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.execution.etdump import read_trace
from ptekit.frontend.execution.program import Program
from ptekit.frontend.profiling.findings import Comparison, Profile
from ptekit.frontend.records.contents import Method

_RESOLUTION = 0.02
_MOST_TURNS = 200


@dataclass(frozen=True)
class Plan:
    method: str | None = None
    inputs: Sequence[Path] = ()
    runs: int = 5
    # For further turns, while two programs' times are too close to call.
    budget_seconds: float = 30


def measure(program: Program, plan: Plan) -> tuple[Profile, bytes | None]:
    """And the ETDump, if it ran."""
    profile = Profile.estimated(program.inspection, plan.method)
    method = program.inspection.method(plan.method)
    process = program.runner.timed_process
    if not process:
        notes = [f"nothing was timed: here it would run on {program.runs_on}"]
        if plan.inputs:
            notes += _given_inputs(program, method, plan.inputs)[1]
        return replace(profile, notes=notes), None
    leaves, notes = _inputs(program, method, plan.inputs)
    calls = [(method.name, leaves)] * (1 + plan.runs)
    with ScratchFolder() as scratch:
        dump = scratch / "etdump"
        files = program.snapshot
        request = RuntimeRequest(
            files.program, files.data, calls, traces=True, etdump=dump, returns_outputs=False
        )
        first, *rest = process.ask(request)
        profile = profile.with_trace(read_trace(dump, method), program.runs_on)
        times = [each.seconds for each in rest]
        return replace(
            profile,
            load_seconds=first.load_seconds,
            first_seconds=first.seconds,
            run_seconds=times,
            notes=[*profile.notes, *notes],
        ), dump.read_bytes()


def compare(paths: Sequence[Path], plan: Plan) -> Comparison:
    with ExitStack() as stack:
        programs = [stack.enter_context(Program(path)) for path in paths]
        profiles = [Profile.estimated(each.inspection, plan.method) for each in programs]
        methods = [each.inspection.method(plan.method) for each in programs]
        leaves, notes = _inputs(programs[0], methods[0], plan.inputs)
        profiles[0] = replace(profiles[0], notes=notes)
        outputs = []
        for program, method in zip(programs, methods, strict=True):
            if len(method.inputs) != len(leaves):
                raise UsageError(
                    f"{paths[0]} and {paths[1]} take different inputs: add --estimate to compare the rest"
                )
            announce(f"running {program.path}")
            # A program may write to its inputs.
            own = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
            outputs.append(program.call_flat(method, program.records.signature(method), own))
        differences = _differences(*outputs)
        processes = [process for each in programs if (process := each.runner.timed_process)]
        if len(processes) < len(programs):
            return Comparison(profiles, differences, programs[0].runs_on)
        requests = [
            RuntimeRequest(
                each.snapshot.program,
                each.snapshot.data,
                [(method.name, leaves)],
                stays=True,
                returns_outputs=False,
            )
            for each, method in zip(programs, methods, strict=True)
        ]
        loads = [
            process.ask(replace(each, reloads=True))[0]
            for process, each in zip(processes, requests, strict=True)
        ]
        times: list[list[float]] = [[], []]
        deadline = time.monotonic() + plan.budget_seconds
        while (turn := len(times[0])) < plan.runs or (
            turn < _MOST_TURNS
            and time.monotonic() < deadline
            and not is_settled(times[1], times[0], _RESOLUTION)
        ):
            announce(f"timing, turn {turn + 1}")
            for at in (turn % 2, 1 - turn % 2):
                times[at].append(processes[at].ask(requests[at])[0].seconds)
        timed = [
            replace(
                profile,
                measured_on=each.runs_on,
                load_seconds=first.load_seconds,
                first_seconds=first.seconds,
                run_seconds=own,
            )
            for profile, each, first, own in zip(profiles, programs, loads, times, strict=True)
        ]
        return Comparison(timed, differences, programs[0].runs_on, *ratio(times[1], times[0]))


def _differences(first: Sequence[Any], second: Sequence[Any]) -> list[float | str]:
    if len(first) != len(second):
        return [f"is one of {len(second)}, and not of {len(first)}"]
    found = map(Tolerance(0, 0).compare, second, first)
    return [each.fault or 0.0 if each.error is None else each.error for each in found]


def _inputs(program: Program, method: Method, paths: Sequence[Path]) -> tuple[list[Any], list[str]]:
    """The inputs of one call, and what the user should know of them."""
    return _given_inputs(program, method, paths) if paths else (_random_inputs(program, method), [])


def _given_inputs(program: Program, method: Method, paths: Sequence[Path]) -> tuple[list[Any], list[str]]:
    call = read_calls(paths, program, method)[0]
    leaves = checked_inputs(program.records.signature(method), call.leaves, method)
    return leaves, [call.warning] if call.warning else []


def _random_inputs(program: Program, method: Method) -> list[Any]:
    """They have the largest shapes. Integers are zeros, which are valid indices and positions."""
    signature = program.records.signature(method)
    generator, leaves = torch.Generator().manual_seed(0), list[Any]()
    for at, value in enumerate(method.inputs):
        if value.shape is None and signature.constants is None:
            raise UsageError(f"input {at} of {method.name} is no tensor: give a samples file with --input")
        if value.shape is None:
            leaves.append((signature.constants or {}).get(at))
        elif (dtype := getattr(torch, value.type)).is_floating_point:
            leaves.append(torch.randn(value.shape, generator=generator).to(dtype))
        else:
            leaves.append(torch.full(value.shape, dtype == torch.bool, dtype=dtype))
    return leaves
