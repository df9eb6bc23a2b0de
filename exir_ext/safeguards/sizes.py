"""Handles dynamic sizes that a runtime would get wrong: those that tracing fixed, and those that may be 0."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.graph.domain import Guard
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.programs import tensors_around
from ptekit.exir_ext.safeguards.cpu_calls import keep_on_cpu
from ptekit.exir_ext.torch_internals import computing_shapes, fake_mode_of


def make_fixed_axes_static(program: ExportedProgram) -> None:
    """Gives a static size to each input axis that tracing has specialized to one value.

    ExecuTorch would otherwise take the axis for a dynamic one, and accept smaller sizes.
    """
    for node in dict.fromkeys(axis.input for axis in InputAxes(program).fixed):
        value = node.meta["val"]
        with computing_shapes(fake_mode_of([value])):
            node.meta["val"] = torch.empty_strided(
                list(map(_as_int_if_fixed, value.shape)),
                list(map(_as_int_if_fixed, value.stride())),
                dtype=value.dtype,
            )
        node.meta.pop("tensor_meta", None)


def _as_int_if_fixed(size: int | torch.SymInt) -> int | torch.SymInt:
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def keep_empty_tensors_on_cpu(program: ExportedProgram) -> None:
    """Marks each call that meets an empty tensor at some size in the domain, as `x[1:]` is at size 1.

    GPU runtimes broadcast an empty axis to 1, or leave the elements of an earlier call in its place.
    """
    axes = InputAxes(program)
    domain = domain_of(program)
    if not domain.spans:
        return

    @cache
    def reason_for(size: sympy.Expr) -> str | None:
        if not size.free_symbols or not size.free_symbols <= domain.spans.keys():
            return None
        is_not_empty = Guard(size >= 1)
        points = domain.counterexamples(is_not_empty)
        if not points:
            return None
        where = axes.describe(points[-1], is_not_empty.symbols)
        return f"a tensor is empty where {where} (a larger lower bound avoids it)"

    for node in program.graph.nodes:
        if node.op != "call_function" or aten_op(node) is aten.sym_size.int:
            continue
        sizes: Iterable[Any] = (size for tensor in tensors_around(node) for size in tensor.shape)
        reasons = (reason_for(size.node.expr) for size in sizes if isinstance(size, torch.SymInt))
        if reason := next(filter(None, reasons), None):
            keep_on_cpu(node, reason)
