"""Finds the first operator that a program gets wrong. A file has no source lines, so this goes by values."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_structure

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import aten_op, display_name, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import module_path, source_line
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.transforms import drop_dead_code
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.export.entry_points import lower
from ptekit.frontend.verification.findings import Divergence


def by_values(
    program: ExportedProgram, inputs: Sequence[Any], computed: Sequence[Any], tolerance: Tolerance
) -> Divergence | None:
    """`computed` holds all that the file computed on the way. `program` is the model, made functional.

    An operator is right if one of those is its result. Failing that, it is right if all of its readers are,
    since it may have been fused into them.
    """
    by_size = defaultdict(list)
    for value in filter(torch.is_tensor, computed):
        by_size[value.numel()].append(value.flatten())
    found = set()

    def look_for(node: Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and any(
            _is_same(value.flatten(), other, tolerance) for other in by_size[value.numel()]
        ):
            found.add(node)
        return value

    evaluate(program, inputs, look_for)
    wrong: dict[Node, None] = {}
    for node in reversed(_computed_nodes(program)):
        if node not in found and any(user.op == "output" or user in wrong for user in node.users):
            wrong[node] = None
    return _blame(next(reversed(wrong))) if wrong else None


def by_bisection(
    program: ExportedProgram,
    inputs: Sequence[Any],
    partitioners: Sequence[Any],
    run: Callable[[Sequence[Path]], Sequence[Any]],
    tolerance: Tolerance,
) -> Divergence | None:
    """Lowers ever closer prefixes of the model afresh, and runs them. None if the whole of it is right."""
    nodes = [node for node in _computed_nodes(program) if isinstance(node.meta["val"], torch.Tensor)]

    def is_wrong(last: Node) -> bool:
        prefix = _up_to(program, last)
        with ScratchFolder() as scratch:
            actual = run(lower(prefix, backend=partitioners).save(scratch / "prefix.pte"))
        return not tolerance.agree(actual, evaluate(prefix, inputs))

    if not nodes or not is_wrong(nodes[-1]):
        return None
    return _blame(nodes[bisect_left(nodes, True, hi=len(nodes) - 1, key=is_wrong)])


def _up_to(program: ExportedProgram, last: Node) -> ExportedProgram:
    """The program cut after a node. It returns each tensor that the rest would read."""
    prefix = programs.copy_program(program)
    nodes = _computed_nodes(prefix)
    kept = nodes[: [node.name for node in nodes].index(last.name) + 1]
    inside = set(kept)
    results = [
        node
        for node in kept
        if isinstance(node.meta["val"], torch.Tensor) and not inside.issuperset(node.users)
    ]
    prefix.graph.output_node().args = (tuple(results),)
    prefix.graph_signature.output_specs = [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in results
    ]
    call = ModuleCallSignature([], [], program.call_spec.in_spec, tree_structure(tuple(results)))
    prefix.module_call_graph[:] = [ModuleCallEntry("", call)]
    return drop_dead_code(prefix)


def _computed_nodes(program: ExportedProgram) -> list[Node]:
    """The calls that depend on an input or on state. The rest may have been folded into constants."""
    varying = programs.varying_nodes(program)
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return [node for node in calls if node in varying and programs.tensors_of(node)]


def _is_same(expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance) -> bool:
    if expected.is_floating_point() != actual.is_floating_point() or not expected.numel():
        return not expected.numel()
    # A few elements rule out most candidates.
    step = len(expected) // 61 + 1
    is_near = (
        step == 1 or not Tolerance(0.5, tolerance.atol).compare_values(actual[::step], expected[::step]).fault
    )
    return is_near and not tolerance.compare_values(actual, expected).fault


def _blame(node: Node) -> Divergence:
    node = first_input(node) if is_getitem(node) else node
    return Divergence(display_name(aten_op(node)), module_path(node), source_line(node))
