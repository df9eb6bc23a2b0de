"""Which tensors share memory, and mending what `torch.export` makes of those that are written to."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, written_inputs


def storage_of(value: Any) -> StorageWeakRef | None:
    """Equal for tensors that are views of one another, real or fake."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else None


def written_placeholders(program: ExportedProgram) -> list[Node]:
    """Those that a program changes, or whose memory it does. It need not be functional."""
    nodes = (node for graph in programs.graphs(program) for node in graph.nodes)
    written = {storage_of(each.meta.get("val")) for node in nodes for each in written_inputs(node)} - {None}
    declared = {spec.target for spec in program.graph_signature.output_specs} - {None}
    return [
        node
        for node, spec in programs.input_specs(program).items()
        if (spec.target or node.name) in declared or (written and storage_of(node.meta.get("val")) in written)
    ]


def merge_tied_state(editor: Editor) -> bool:
    """Keeps one name for a changing weight that has several. PyTorch cannot functionalize it otherwise."""
    weights, written = programs.weights(editor.program), written_placeholders(editor.program)
    by_storage = defaultdict(list)
    for node in filter(weights.__contains__, written):
        by_storage[storage_of(weights[node])].append(node)
    merged: dict[Node, Node] = {}
    for one, other in (pair for nodes in by_storage.values() for pair in combinations(nodes, 2)):
        if weights[one].is_set_to(weights[other]):
            merged.setdefault(other, one)
        elif overlap(weights[one], weights[other]):
            names = " and ".join(str(editor.input_specs[node].target) for node in (one, other))
            raise PtekitError(
                f"{names} overlap in memory, and the model writes to it. A program cannot hold that: "
                "keep one buffer, and take the views in forward"
            )
    for spare, kept in merged.items():
        editor.replace(spare, kept)
    return bool(merged)


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    def span(x: torch.Tensor) -> range:
        reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
        return range(x.data_ptr(), x.data_ptr() + reach * x.element_size() if x.numel() else 0)

    return max(span(one).start, span(other).start) < min(span(one).stop, span(other).stop)


def keep_values_from_before_assignments(editor: Editor) -> bool:
    """`self.buffer = x` is traced as a final copy, which would change what still names the old tensor."""
    assignments = list(_assignments(editor))
    old = {storage_of(first_input(node).meta["val"]) for node in assignments}
    output = editor.graph.output_node()
    sources = [(node, node.args[1]) for node in assignments] + [
        (output, read) for read in output.all_input_nodes
    ]
    stale = [(reader, read) for reader, read in sources if storage_of(read.meta.get("val")) in old]
    for reader, read in stale:
        copy = editor.call(assignments[0], aten.clone.default, read)
        if reader is output:
            reader.replace_input_with(read, copy)
        else:
            reader.update_arg(1, copy)
    return bool(stale)


def _assignments(editor: Editor) -> Iterator[Any]:
    """`torch.export` adds them by hand, so their names differ from those of traced calls."""
    for node in editor.graph.nodes:
        if aten_op(node) is aten.copy_.default and node.name.startswith("copy__default"):
            yield node


def check_inputs_are_distinct(program: ExportedProgram) -> None:
    """Tracing takes one tensor that is given twice for one input, and drops the other."""
    inputs = programs.user_inputs(program)
    by_storage = defaultdict(list)
    examples = tree_leaves(program.example_inputs or ())
    for position, node in enumerate(inputs):
        for value in (node.meta.get("val"), *examples[position : position + 1]):
            by_storage[storage_of(value)].append(node)
    by_storage.pop(None, None)
    for nodes in (list(dict.fromkeys(nodes)) for nodes in by_storage.values()):
        is_lost = any(node.users for node in nodes) and not all(node.users for node in nodes)
        if len(nodes) > 1 and (is_lost or not set(nodes).isdisjoint(written_placeholders(program))):
            raise PtekitError(
                f"the example inputs {' and '.join(node.name for node in nodes)} shared their memory, so "
                "torch.export took them for one. Export with a .clone() of each, or give ptekit the module"
            )
