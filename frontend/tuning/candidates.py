"""Finds a model's problems, and writes a small program for each form of each."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.tuning import BY_METHOD, Problem, Table, record_problem
from ptekit.frontend.export.entry_points import lower
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.records.candidates import Entry
from ptekit.frontend.records.samples import save_samples

# A candidate is for the same device, but it has none of the model's modules.
_SHARED_OPTIONS = ("targets", "texture_limits", "force_fp16")


def find_problems(backend: str, export: Callable[[Mapping[str, Any]], object]) -> list[tuple[Problem, int]]:
    """Each with its count, the most work first. `export` lowers the model, with these options added."""
    found: list[Problem] = []
    with record_problem.listening(found.append):
        export({"tuning": Table(backend, ())})
    counts, problems = Counter(each.key for each in found), {each.key: each for each in found}
    pairs = ((problems[key], count) for key, count in counts.items())
    return sorted(pairs, key=lambda pair: -pair[0].operations * pair[1])


def write_candidates(
    problems: Sequence[tuple[Problem, int]], backend: str, options: Mapping[str, Any], folder: Path
) -> Iterator[Entry]:
    """A problem at a time, so that none is written once a budget is spent."""
    shared = {name: value for name, value in options.items() if name in _SHARED_OPTIONS}
    for number, (problem, calls) in enumerate(problems):
        module, inputs = problem.example()
        write = _write_methods if problem.is_one_program else _write_programs
        export = partial(_export, problem, backend, shared)
        programs = write(problem, torch.export.export(module, inputs), export, folder / f"{number:03}")
        with torch.no_grad():
            samples = save_samples(
                folder / f"{number:03}.samples.ptd", {"forward": [(inputs, module(*inputs))]}
            )
        yield Entry(problem.key, calls, problem.operations, problem.tolerance, samples.name, programs)


def _write_programs(problem: Problem, program: ExportedProgram, export: Any, stem: Path) -> dict[str, str]:
    names = {}
    for form in problem.forms:
        lowered, possible = export(program, form, "host")
        if form in possible:
            names[form] = lowered.save(stem.with_name(f"{stem.name}-{form.replace(' ', '-')}.pte"))[0].name
    return names


def _write_methods(problem: Problem, program: ExportedProgram, export: Any, stem: Path) -> dict[str, str]:
    lowered, possible = export(dict.fromkeys(problem.forms, program), BY_METHOD, "device")
    if not possible:
        return {}
    name = lowered.save(stem.with_suffix(".pte"))[0].name
    return {form: f"{name}#{form}" for form in possible}


def _export(
    problem: Problem, backend: str, shared: Mapping[str, Any], model: Any, form: str, io: str
) -> tuple[Lowered, list[str]]:
    """And the forms that it could take. Any other's time would be that of some other call."""
    seen: list[Problem] = []
    options = {**shared, **problem.options, "tuning": Table(backend, ((problem.key, form),))}
    with record_problem.listening(seen.append), announce.listening(None):
        lowered = lower(
            model, backend=backend, options=options, io=io, quantize=problem.quantize, require_full=True
        )
    own = [each.forms for each in seen if each.key == problem.key]
    return lowered, [name for name in problem.forms if own and all(name in forms for forms in own)]
