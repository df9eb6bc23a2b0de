"""Finds a model's tuning problems, and writes a candidate program for each variant of each problem."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.tuning import BY_METHOD, Problem, Table, record_problem
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.export.entry_points import lower
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.records.candidates import Entry
from ptekit.frontend.records.samples import save_samples

# One program, or one for each method.
_Candidate: TypeAlias = ExportedProgram | Mapping[str, ExportedProgram]
# This is `_export` with its first three arguments bound.
_Export: TypeAlias = Callable[[_Candidate, str, str], tuple[Lowered, list[str]]]


def find_problems(backend: str, export: Callable[[Mapping[str, Any]], object]) -> list[tuple[Problem, int]]:
    """Returns each problem with the number of calls that have it, those with the most work first.

    `export` lowers the model with the given options added.
    """
    met: list[Problem] = []
    with record_problem.listening(met.append):
        export({"tuning": Table(backend, ())})
    counts = Counter(problem.key for problem in met)
    by_key = {problem.key: problem for problem in met}
    keys = sorted(by_key, key=lambda key: by_key[key].operations * counts[key], reverse=True)
    return [(by_key[key], counts[key]) for key in keys]


def write_candidates(
    problems: Sequence[tuple[Problem, int]], backend: str, options: Mapping[str, Any], folder: Path
) -> Iterator[Entry]:
    """Writes each problem's candidates when its entry is asked for, so that none is written in vain."""
    device_options = load_backend(backend).device_options
    shared = {name: value for name, value in options.items() if name in device_options}
    for number, (problem, calls) in enumerate(problems):
        module, inputs = problem.example()
        write = _write_methods if problem.is_one_program else _write_programs
        export = partial(_export, problem, backend, shared)
        programs = write(problem, torch.export.export(module, inputs), export, folder / f"{number:03}")
        with torch.no_grad():
            sample = (inputs, module(*inputs))
            samples = save_samples(folder / f"{number:03}.samples.ptd", {"forward": [sample]})
        yield Entry(
            key=problem.key,
            calls=calls,
            operations=problem.operations,
            tolerance=problem.tolerance,
            samples=samples.name,
            programs=programs,
        )


def _write_programs(
    problem: Problem, program: ExportedProgram, export: _Export, stem: Path
) -> dict[str, str]:
    """Writes one file for each variant, and returns the files' names by variant."""
    names = {}
    for variant in problem.variants:
        lowered, available = export(program, variant, "host")
        if variant in available:
            path = stem.with_name(f"{stem.name}-{variant.replace(' ', '-')}.pte")
            lowered.save(path)
            names[variant] = path.name
    return names


def _write_methods(problem: Problem, program: ExportedProgram, export: _Export, stem: Path) -> dict[str, str]:
    """Writes one file with a method for each variant, and returns `FILE#METHOD` by variant."""
    lowered, available = export(dict.fromkeys(problem.variants, program), BY_METHOD, "device")
    if not available:
        return {}
    path = stem.with_suffix(".pte")
    lowered.save(path)
    return {variant: f"{path.name}#{variant}" for variant in available}


def _export(
    problem: Problem, backend: str, shared: Mapping[str, Any], model: _Candidate, variant: str, io: str
) -> tuple[Lowered, list[str]]:
    """Lowers a problem's example with one variant chosen. Also returns the variants that were available.

    Choosing an unavailable variant gives some other call, whose time would mislead.
    """
    met: list[Problem] = []
    options = {**shared, **problem.options, "tuning": Table(backend, ((problem.key, variant),))}
    with record_problem.listening(met.append), announce.listening(None):
        lowered = lower(
            model, backend=backend, options=options, io=io, quantize=problem.quantize, require_full=True
        )
    offers = [other.variants for other in met if other.key == problem.key]
    if not offers:
        return lowered, []
    return lowered, [name for name in problem.variants if all(name in offered for offered in offers)]
