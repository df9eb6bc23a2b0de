"""Finds the first operator that a program gets wrong, by comparing values or by bisecting the model."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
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
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.export.entry_points import lower
from ptekit.frontend.verification.findings import Divergence

# Two large tensors are first compared on about this many elements, which rules out most pairs.
_SPOT_CHECKED_ELEMENTS = 61


def by_values(
    program: ExportedProgram, inputs: Sequence[Any], computed: Sequence[Any], tolerance: Tolerance
) -> Divergence | None:
    """Finds the first operator whose result is not among the values that the file computed.

    `program` is the functionalized model, and `computed` holds every intermediate value of the file's run.
    An operator is right if its result is one of those values. It is also right if all of its users are,
    since it may have been fused into them.
    """
    computed_by_size = defaultdict(list)
    for value in filter(torch.is_tensor, computed):
        computed_by_size[value.numel()].append(value.flatten())
    matched = set()

    def look_for(node: Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            candidates = computed_by_size[value.numel()]
            if any(_matches(value.flatten(), candidate, tolerance) for candidate in candidates):
                matched.add(node)
        return value

    evaluate(program, inputs, look_for)
    wrong: set[Node] = set()
    first_wrong = None
    for node in reversed(_computed_nodes(program)):
        if node not in matched and any(user.op == "output" or user in wrong for user in node.users):
            wrong.add(node)
            first_wrong = node
    return None if first_wrong is None else _divergence_at(first_wrong)


def by_bisection(
    program: ExportedProgram,
    inputs: Sequence[Any],
    partitioners: Sequence[Partitioner],
    run: Callable[[Sequence[Path]], Sequence[Any]],
    tolerance: Tolerance,
) -> Divergence | None:
    """Lowers and runs prefixes of the model, to find the shortest one that is wrong.

    `run` takes the files of a saved program and returns its outputs. The result is None if the whole model
    is right when it is lowered again.
    """
    nodes = [node for node in _computed_nodes(program) if isinstance(node.meta["val"], torch.Tensor)]

    def is_wrong(last: Node) -> bool:
        prefix = _prefix_up_to(program, last)
        with ScratchFolder() as scratch:
            actual = run(lower(prefix, backend=partitioners).save(scratch / "prefix.pte"))
        return not tolerance.agree(actual, evaluate(prefix, inputs))

    if not nodes or not is_wrong(nodes[-1]):
        return None
    first_wrong = bisect_left(nodes, True, hi=len(nodes) - 1, key=is_wrong)
    return _divergence_at(nodes[first_wrong])


def _prefix_up_to(program: ExportedProgram, last: Node) -> ExportedProgram:
    """Returns the program cut off after a node. Its outputs are the tensors that the rest would read."""
    prefix = programs.copy_program(program)
    nodes = _computed_nodes(prefix)
    last_position = [node.name for node in nodes].index(last.name)
    kept = nodes[: last_position + 1]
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
    """Returns the calls that depend on an input or on state. The others may have been constant-folded."""
    varying = programs.varying_nodes(program)
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return [node for node in calls if node in varying and programs.tensors_of(node)]


def _matches(expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance) -> bool:
    """Says whether two flat tensors of one length hold the same values."""
    if not expected.numel():
        return True
    if expected.is_floating_point() != actual.is_floating_point():
        return False
    step = len(expected) // _SPOT_CHECKED_ELEMENTS + 1
    if step > 1:
        spot_check = Tolerance(tolerances.SPOT_CHECK, tolerance.atol)
        if spot_check.compare_values(actual[::step], expected[::step]).fault:
            return False
    return not tolerance.compare_values(actual, expected).fault


def _divergence_at(node: Node) -> Divergence:
    node = first_input(node) if is_getitem(node) else node
    return Divergence(display_name(aten_op(node)), module_path(node), source_line(node))
