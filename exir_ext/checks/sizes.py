"""Checks the sizes of dynamic inputs. The runtime itself checks only that their elements fit in memory."""

import operator

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.checks.checklist import Checklist
from ptekit.exir_ext.checks.kinds import Holds
from ptekit.exir_ext.checks.terms import Inexpressible, Input, Size, apply, between
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.axes import Axis, InputAxes
from ptekit.exir_ext.graph.domain import Domain, Guard
from ptekit.exir_ext.graph.provenance import file_and_line


def check_sizes(program: ExportedProgram, checklist: Checklist) -> None:
    """Checks every axis of each input that has a dynamic one, and every guard of the domain."""
    axes = InputAxes(program)
    for axis in axes:
        _check_axis(program, axes, axis, checklist)
    for position, node in dict.fromkeys((axis.position, axis.input) for axis in axes):
        for number, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, torch.SymInt):
                condition = apply(operator.eq, Size(Input(position), number), size)
                checklist.add(Holds(condition, f"axis {number} of {node.name} is {size}"))
    for guard in _needed_guards(checklist.domain):
        _check_guard(program, guard, checklist)


def unusual_requirements(program: ExportedProgram) -> list[str]:
    """Lists the requirements that go beyond the declared ranges, for a file that will have no checks."""
    axes = InputAxes(program)
    checklist = Checklist(program)
    requirements = []
    for symbol, (declared, _) in axes.declared_spans().items():
        low = checklist.domain.spans[symbol][0]
        if declared == 0 or low > 2:
            axis = axes.axis_by_symbol[symbol]
            requirements.append(f"{axis} is at least {checklist.domain.bounds(axis.formula).lower}")
    return requirements + [
        _requirement(program, guard, checklist) for guard in _needed_guards(checklist.domain)
    ]


def _needed_guards(domain: Domain) -> list[Guard]:
    """Returns the guards that do not follow from the ranges alone."""
    everywhere = Domain(domain.spans, domain.example)
    return [guard for guard in domain.guards if not everywhere.proves(guard.formula)]


def _requirement(program: ExportedProgram, guard: Guard, checklist: Checklist) -> str:
    line = file_and_line(guard.source)
    return checklist.in_words(program, guard.formula) + (f", as tracing assumed at {line}" if line else "")


def _check_axis(program: ExportedProgram, axes: InputAxes, axis: Axis, checklist: Checklist) -> None:
    size = Size(Input(axis.position), axis.number)
    if axis in axes.axis_by_symbol.values():
        limits = checklist.domain.bounds(axis.formula)
        low = int(limits.lower)
        high = int(limits.upper)
        checklist.add(Holds(between(low, size, high), f"{axis} is from {low} to {high}"))
        if axis.affine.scale == 1 and axis.affine.symbol.is_Symbol:
            # Every size in that range is possible.
            return
    expected = checklist.in_words(program, axis.formula)
    checklist.add(Holds(apply(operator.eq, size, checklist.term(axis.formula)), f"{axis} is {expected}"))


def _check_guard(program: ExportedProgram, guard: Guard, checklist: Checklist) -> None:
    requirement = _requirement(program, guard, checklist)
    try:
        checklist.add(Holds(checklist.term(guard.formula), requirement))
    except Inexpressible as error:
        if Domain(checklist.domain.spans, checklist.domain.example).counterexamples(guard):
            raise PtekitError(
                f"the program is valid only if {requirement}, and ExecuTorch's runtime has no {error} "
                "to check that with. Give fixed sizes, or leave out the checks with check_inputs=False"
            ) from None
