"""Dynamic sizes that a runtime would get wrong: those that tracing has fixed, and those that may be 0."""

from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.graph.domain import Guard
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.safeguards.cpu_calls import keep_on_cpu
from ptekit.exir_ext.torch_internals import computing_shapes, fake_mode_of


def make_fixed_axes_static(program: ExportedProgram) -> None:
    """ExecuTorch would take an axis that tracing has fixed for a dynamic one, and accept smaller sizes."""
    for node in dict.fromkeys(axis.input for axis in InputAxes(program).fixed):
        value = node.meta["val"]
        with computing_shapes(fake_mode_of([value])):
            node.meta["val"] = torch.empty_strided(
                list(map(_plain, value.shape)), list(map(_plain, value.stride())), dtype=value.dtype
            )
        node.meta.pop("tensor_meta", None)


def _plain(size: int | torch.SymInt) -> int | torch.SymInt:
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def keep_empty_tensors_on_cpu(program: ExportedProgram) -> None:
    """Marks each call that meets an empty tensor at some size in the domain, as `x[1:]` is at size 1.

    GPU runtimes broadcast an empty axis to 1, or leave the elements of an earlier call in its place.
    """
    axes = InputAxes(program)
    domain = domain_of(program)
    reasons: dict[object, str | None] = {}

    def reason_for(size: Any) -> str | None:
        formula = size.node.expr
        if formula not in reasons:
            guard = Guard(formula >= 1)
            is_of_inputs = formula.free_symbols and formula.free_symbols <= domain.spans.keys()
            points = domain.counterexamples(guard) if is_of_inputs else []
            reasons[formula] = None
            if points:
                where = axes.describe(points[-1], guard.symbols)
                reasons[formula] = f"a tensor is empty where {where} (a larger lower bound avoids it)"
        return reasons[formula]

    for node in program.graph.nodes if domain.spans else ():
        if node.op == "call_function" and aten_op(node) is not aten.sym_size.int:
            tensors = (x for each in (node, *node.all_input_nodes) for x in programs.tensors_of(each))
            sizes = (size for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
            if reason := next(filter(None, map(reason_for, sizes)), None):
                keep_on_cpu(node, reason)
