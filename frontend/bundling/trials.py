"""What a bundle checks: each method of a program against its samples, or each candidate of a problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection import Inspection, inspect
from ptekit.frontend.samples import quantization_of, read_samples
from ptekit.frontend.shrinking import Record
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tuning.candidates import read_manifest
from ptekit.frontend.verification.comparison import DEFAULT_RTOL, require_tolerances
from ptekit.frontend.verification.subjects import data_file

# Over the largest output, by dtype or encoding. With no model at hand, they cannot be measured.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "fp16": 1e-2, "int8": 5e-2, "int4": 0.3}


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
    for name, pairs in calls.items():
        if any(len(inputs) != len(found.method(name).inputs) or not outputs for inputs, outputs in pairs):
            raise UsageError(f"{samples} does not match the inputs and outputs of {name} in {path}")
        dtypes = {x.dtype for inputs, outputs in pairs for x in (*inputs, *outputs)}
        yield Trial(
            path.name if name == "forward" else f"{path.name}#{name}",
            *(path, data_file(found, None), name, samples, name),
            _usual_tolerance(found, dtypes, samples) if tolerance is None else tolerance,
            *_needs(path),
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
    return delegate_ids, any(plan.operators for plan in plans)


def _usual_tolerance(found: Inspection, dtypes: set[torch.dtype], samples: Path) -> float:
    file = PteFile.open(found.file)
    task, quantized = TaskRecord.stored_in(file), Record.stored_in(file)
    names = [
        *map(dtype_name, dtypes),
        *(dtype for weight in found.weights for dtype in weight.dtypes if dtype.endswith("float16")),
        task and task.settings.get("dtype"),
        # A rounded activation can fall on either side of a step.
        quantized and quantized.recipe.get("activations"),
        quantized and quantized.digest != quantization_of(samples) and quantized.recipe.get("scheme"),
    ]
    facts = (each.facts for method in found.methods for each in method.delegates if each.facts)
    declared = [error for each in facts for error in each.approximations.values()]
    return max(DEFAULT_RTOL, *declared, *(_TOLERANCES.get(str(name), 0) for name in names))
