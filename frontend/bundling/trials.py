"""Lists what a bundle checks: each method of a program that has samples, or each tuning candidate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ptekit.exir_ext.decoder_style import DECODE, PREFILL
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.kernels.needs import is_built_in
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.bundling.replays import NO_REPLAY, ReplayPlan, plan_replay
from ptekit.frontend.execution.comparison import require_tolerances
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.execution.sample_checks import (
    another_export_text,
    is_from_another_export,
    usual_tolerance,
)
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection import Inspection, inspect
from ptekit.frontend.records.candidates import read_manifest
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.samples import origin_of, read_samples

# The inputs and the outputs of each call.
_Calls = Sequence[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]


@dataclass(frozen=True)
class Trial:
    """One method that a bundle checks against samples and times."""

    name: str
    program: Path
    data: Path | None
    method: str
    samples: Path
    # The method under which the samples are stored.
    sampled_method: str
    tolerance: float
    delegate_ids: frozenset[str]
    has_cpu_calls: bool
    # The key of a tuning problem. The candidates that share a key are timed in interleaved runs.
    problem: str = ""
    warning: str | None = None
    # The method of each call. It is empty if all calls are of `method`.
    call_methods: Sequence[str] = ()
    # Whether a call can be made twice in a row. A recurrent decoder can only go on, or start again.
    can_rewind: bool = True
    replay: ReplayPlan = NO_REPLAY


def trials_of(path: Path, tolerance: float | None) -> list[Trial]:
    """Returns the trials of a program, or of a folder of tuning candidates."""
    require_tolerances(tolerance or 0)
    return list(_of_candidates(path) if path.is_dir() else _of_program(path, tolerance))


def _of_program(path: Path, tolerance: float | None) -> Iterator[Trial]:
    inspection = inspect(path)
    samples = data_path(path, ".samples.ptd")
    if not samples.exists():
        raise UsageError(f"there is no {samples} beside {path}: write it with `ptekit export --samples`")
    if not (calls_by_method := read_samples(samples)):
        raise UsageError(f"{samples} has no sample")
    file = PteFile.open(path)
    task = Records(file).task
    origin = origin_of(samples)
    warning = another_export_text(samples, path) if is_from_another_export(origin, file) else None
    if warning and tolerance is None:
        raise UsageError(f"{warning}: export again with --samples, or give --rtol to use these all the same")
    for method, calls in calls_by_method.items():
        for inputs, outputs in calls:
            if len(inputs) != len(inspection.method(method).inputs) or not outputs:
                raise UsageError(f"{samples} does not match the inputs and outputs of {method} in {path}")

    def trial(method: str, sampled_method: str, call_methods: Sequence[str] = ()) -> Trial:
        calls = calls_by_method[sampled_method]
        call_count = call_methods.count(method) or len(calls)
        # A task's first call starts at position 0, whatever state the calls before it have left.
        can_repeat = task is not None
        usual = usual_tolerance(inspection, file, sampled_method, calls, origin)
        return Trial(
            name=path.name if method == "forward" else f"{path.name}#{method}",
            program=path,
            data=data_file(inspection, None),
            method=method,
            samples=samples,
            sampled_method=sampled_method,
            tolerance=usual if tolerance is None else tolerance,
            delegate_ids=_delegate_ids(file),
            has_cpu_calls=_has_cpu_calls(file),
            warning=warning,
            call_methods=call_methods,
            can_rewind=task is None or task.can_rewind,
            replay=plan_replay(inspection.method(method), call_count, can_repeat=can_repeat),
        )

    for method in calls_by_method:
        yield trial(method, method)
    call_methods = _as_prefill_and_decode(inspection, calls_by_method)
    if DECODE in call_methods:
        yield trial(DECODE, "forward", call_methods)


def _as_prefill_and_decode(inspection: Inspection, calls_by_method: Mapping[str, _Calls]) -> list[str]:
    """Returns the method that a text runner would use for each sample of `forward`.

    The list is empty unless the file has `prefill` and `decode` too, and `decode` has no samples of its own.
    """
    names = {method.name for method in inspection.methods}
    if not names >= {PREFILL, DECODE} or DECODE in calls_by_method:
        return []
    decode_shapes = [value.shape for value in inspection.method(DECODE).inputs]
    return [
        DECODE if [list(tensor.shape) for tensor in inputs] == decode_shapes else PREFILL
        for inputs, _ in calls_by_method.get("forward", ())
    ]


def _of_candidates(folder: Path) -> Iterator[Trial]:
    _, entries = read_manifest(folder)
    for entry in entries:
        samples = folder / entry.samples
        # Reading the samples refuses a missing or damaged file.
        read_samples(samples)
        for variant, name in entry.programs.items():
            candidate = entry.candidate(variant, folder)
            file = PteFile.open(candidate.program)
            yield Trial(
                name=name,
                program=candidate.program,
                data=candidate.data,
                method=candidate.method,
                samples=samples,
                sampled_method="forward",
                tolerance=entry.tolerance,
                delegate_ids=_delegate_ids(file),
                has_cpu_calls=_has_cpu_calls(file),
                problem=entry.key,
            )


def _delegate_ids(file: PteFile) -> frozenset[str]:
    return frozenset(delegate.id for plan in file.program.execution_plan for delegate in plan.delegates)


def _has_cpu_calls(file: PteFile) -> bool:
    """Says whether a file calls any operator that is not built into the runtime."""
    operators = (operator for plan in file.program.execution_plan for operator in plan.operators)
    return not all(is_built_in(f"{operator.name}.{operator.overload}".rstrip(".")) for operator in operators)
