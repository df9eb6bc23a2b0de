"""Times one program, or interleaves the runs of two until it is clear which is faster."""

import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.running import RuntimeRequest
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.timing import is_conclusive, ratio
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.calls import read_calls
from ptekit.frontend.execution.comparison import EXACT
from ptekit.frontend.execution.etdump import read_trace
from ptekit.frontend.execution.program import Program
from ptekit.frontend.profiling.findings import Comparison, Profile
from ptekit.frontend.records.contents import Method

# A relative difference in time below this does not matter.
_RESOLUTION = 0.02
_MAX_ROUNDS = 200


@dataclass(frozen=True)
class TimingSettings:
    """What to time, and for how long."""

    # The method's name. None stands for the default method.
    method: str | None = None
    # The files that hold the inputs. Without any, the inputs are random.
    inputs: Sequence[Path] = ()
    # The number of timed runs after the first.
    runs: int = 5
    # The time within which more runs are added, while two programs' times are too close to tell apart.
    budget_seconds: float = 30


def measure(program: Program, settings: TimingSettings) -> tuple[Profile, bytes | None]:
    """Returns a program's profile and the runtime's ETDump. Without a real runtime there is no ETDump."""
    profile = Profile.estimated(program.inspection, settings.method)
    method = program.inspection.method(settings.method)
    process = program.runner.timed_process
    if not process:
        notes = [f"nothing was timed: here it would run on {program.runs_on}"]
        if settings.inputs:
            _, warnings = _inputs(program, method, settings.inputs)
            notes += warnings
        return replace(profile, notes=notes), None

    leaves, warnings = _inputs(program, method, settings.inputs)
    calls = [(method.name, leaves)] * (1 + settings.runs)
    with ScratchFolder() as scratch:
        dump = scratch / "etdump"
        files = program.snapshot
        request = RuntimeRequest(
            files.program, files.data, calls, traces=True, etdump=dump, returns_outputs=False
        )
        first_run, *later_runs = process.ask(request)
        profile = profile.with_trace(read_trace(dump, method), program.runs_on)
        profile = replace(
            profile,
            load_seconds=first_run.load_seconds,
            first_seconds=first_run.seconds,
            run_seconds=[run.seconds for run in later_runs],
            notes=[*profile.notes, *warnings],
        )
        return profile, dump.read_bytes()


def compare(paths: Sequence[Path], settings: TimingSettings) -> Comparison:
    """Runs two programs on the same inputs, and compares their outputs and, if possible, their times."""
    with ExitStack() as stack:
        programs = [stack.enter_context(Program(path)) for path in paths]
        profiles = [Profile.estimated(program.inspection, settings.method) for program in programs]
        methods = [profile.method for profile in profiles]
        leaves, warnings = _inputs(programs[0], methods[0], settings.inputs)
        profiles[0] = replace(profiles[0], notes=warnings)
        outputs = []
        for program, method in zip(programs, methods, strict=True):
            if len(method.inputs) != len(leaves):
                raise UsageError(
                    f"{paths[0]} and {paths[1]} take different inputs: add --estimate to compare the rest"
                )
            announce(f"running {program.path}")
            # A program may mutate its inputs.
            copies = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
            outputs.append(program.call_flat(method, program.records.signature(method), copies))
        differences = _differences(*outputs)
        ran_on = programs[0].runs_on

        timers = []
        for program, method in zip(programs, methods, strict=True):
            if not (process := program.runner.timed_process):
                return Comparison(profiles, differences, ran_on)
            files = program.snapshot
            calls = [(method.name, leaves)]
            request = RuntimeRequest(
                files.program, files.data, calls, keeps_loaded=True, returns_outputs=False
            )
            timers.append(_Timer(process, request))
        first_runs = [timer.process.ask(replace(timer.request, reloads=True))[0] for timer in timers]
        baseline, other = timers
        _interleave_runs(baseline, other, settings)

        timed_profiles = [
            replace(
                profile,
                measured_on=program.runs_on,
                load_seconds=first_run.load_seconds,
                first_seconds=first_run.seconds,
                run_seconds=timer.seconds,
            )
            for profile, program, first_run, timer in zip(profiles, programs, first_runs, timers, strict=True)
        ]
        time_ratio, uncertainty = ratio(other.seconds, baseline.seconds)
        return Comparison(timed_profiles, differences, ran_on, time_ratio, uncertainty)


@dataclass
class _Timer:
    """Repeats one call on a runtime, and keeps the time of each run."""

    process: RuntimeProcess
    request: RuntimeRequest
    seconds: list[float] = field(default_factory=list)

    def run(self) -> None:
        self.seconds.append(self.process.ask(self.request)[0].seconds)


def _interleave_runs(baseline: _Timer, other: _Timer, settings: TimingSettings) -> None:
    """Makes the requested runs of both programs, then more until their ratio is clear or time is up."""
    deadline = time.monotonic() + settings.budget_seconds
    for round_number in itertools.count():
        if round_number >= settings.runs:
            is_out_of_budget = round_number >= _MAX_ROUNDS or time.monotonic() >= deadline
            if is_out_of_budget or is_conclusive(other.seconds, baseline.seconds, _RESOLUTION):
                return
        announce(f"timing, round {round_number + 1}")
        # The order alternates, so that a drift in the machine's speed favours neither program.
        order = (baseline, other) if round_number % 2 == 0 else (other, baseline)
        for timer in order:
            timer.run()


def _differences(first: Sequence[Any], second: Sequence[Any]) -> list[float | str]:
    """Returns the error of each of the second outputs against the first, or a phrase where it has none."""
    if len(first) != len(second):
        return [f"is one of {len(second)}, and not of {len(first)}"]
    differences: list[float | str] = []
    for difference in map(EXACT.compare, second, first):
        if difference.error is None:
            differences.append(difference.fault or 0.0)
        else:
            differences.append(difference.error)
    return differences


def _inputs(program: Program, method: Method, paths: Sequence[Path]) -> tuple[list[Any], list[str]]:
    """Returns the inputs of the first call in the files, or random ones, and any warning about them."""
    if not paths:
        return _random_inputs(program, method), []
    call = read_calls(paths, program, method)[0]
    leaves = checked_inputs(program.records.signature(method), call.leaves, method)
    return leaves, [call.warning] if call.warning else []


def _random_inputs(program: Program, method: Method) -> list[Any]:
    """Returns inputs of the largest shapes. Integers are zeros, which are valid indices and positions."""
    constants = program.records.signature(method).constants
    generator = torch.Generator().manual_seed(0)
    leaves: list[Any] = []
    for position, value in enumerate(method.inputs):
        if value.shape is None:
            if constants is None:
                raise UsageError(
                    f"input {position} of {method.name} is no tensor: give a samples file with --input"
                )
            leaves.append(constants.get(position))
            continue
        dtype = getattr(torch, value.type)
        if dtype.is_floating_point:
            leaves.append(torch.randn(value.shape, generator=generator).to(dtype))
        elif dtype == torch.bool:
            leaves.append(torch.ones(value.shape, dtype=dtype))
        else:
            leaves.append(torch.zeros(value.shape, dtype=dtype))
    return leaves
