"""What a bundle checks: each method of a program against its samples, or each candidate of a problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.kernels.needs import is_built_in
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution.comparison import require_tolerances
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.execution.sample_checks import (
    another_export_text,
    is_from_another_export,
    usual_tolerance,
)
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.candidates import read_manifest
from ptekit.frontend.records.samples import origin_of, read_samples


@dataclass(frozen=True)
class Trial:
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
    # The candidates of one problem share this, and are timed in turns.
    problem: str = ""
    warning: str | None = None


def trials_of(path: Path, tolerance: float | None) -> list[Trial]:
    """Of a program, or of a folder of candidates."""
    require_tolerances(tolerance or 0)
    return list(_of_candidates(path) if path.is_dir() else _of_program(path, tolerance))


def _of_program(path: Path, tolerance: float | None) -> Iterator[Trial]:
    found, samples = inspect(path), data_path(path, ".samples.ptd")
    if not samples.exists():
        raise UsageError(f"there is no {samples} beside {path}: write it with `ptekit export --samples`")
    if not (calls := read_samples(samples)):
        raise UsageError(f"{samples} has no sample")
    file = PteFile.open(path)
    origin = origin_of(samples)
    warning = another_export_text(samples, path) if is_from_another_export(origin, file) else None
    if warning and tolerance is None:
        raise UsageError(f"{warning}: export again with --samples, or give --rtol to use these all the same")
    for name, pairs in calls.items():
        if any(len(inputs) != len(found.method(name).inputs) or not outputs for inputs, outputs in pairs):
            raise UsageError(f"{samples} does not match the inputs and outputs of {name} in {path}")
        dtypes = {x.dtype for inputs, outputs in pairs for x in (*inputs, *outputs)}
        yield Trial(
            path.name if name == "forward" else f"{path.name}#{name}",
            *(path, data_file(found, None), name, samples, name),
            usual_tolerance(found, file, dtypes, origin) if tolerance is None else tolerance,
            *_needs(path),
            warning=warning,
        )


def _of_candidates(folder: Path) -> Iterator[Trial]:
    for entry in read_manifest(folder)[1]:
        read_samples(folder / entry.samples)
        for form, name in entry.programs.items():
            program, data, method = entry.candidate(form, folder)
            samples = folder / entry.samples, "forward"
            yield Trial(name, program, data, method, *samples, entry.tolerance, *_needs(program), entry.key)


def _needs(program: Path) -> tuple[frozenset[str], bool]:
    plans = PteFile.open(program).program.execution_plan
    delegate_ids = frozenset(each.id for plan in plans for each in plan.delegates)
    operators = (f"{each.name}.{each.overload}".rstrip(".") for plan in plans for each in plan.operators)
    return delegate_ids, not all(map(is_built_in, operators))
