"""Finds the tensors that share memory, and fixes how `torch.export` traces writes to such tensors."""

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
    """Returns a key that is equal for real or fake tensors that share storage. Other values give None."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_dense else None


def written_placeholders(program: ExportedProgram) -> list[Node]:
    """Returns the placeholders that a program mutates, directly or through a view.

    The program need not be functional.
    """
    nodes = (node for graph in programs.graphs(program) for node in graph.nodes)
    # Tracing adds a `detach_` to each `torch.tensor(...)`, and that changes no element.
    writers = (node for node in nodes if aten_op(node) is not aten.detach_.default)
    written = (tensor for node in writers for tensor in written_inputs(node))
    written_storages = {storage_of(tensor.meta.get("val")) for tensor in written} - {None}
    declared_targets = {spec.target for spec in program.graph_signature.output_specs} - {None}
    return [
        node
        for node, spec in programs.input_specs(program).items()
        if (spec.target or node.name) in declared_targets
        or (written_storages and storage_of(node.meta.get("val")) in written_storages)
    ]


def merge_tied_state(editor: Editor) -> bool:
    """Merges the placeholders of a mutated weight that has several names, and says whether there was any.

    PyTorch cannot functionalize the program otherwise.
    """
    weights = programs.weights(editor.program)
    by_storage = defaultdict(list)
    for node in written_placeholders(editor.program):
        if node in weights:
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
    for duplicate, kept in merged.items():
        editor.replace(duplicate, kept)
    return bool(merged)


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Says whether the address ranges of two real tensors intersect."""
    first = _address_range(one)
    second = _address_range(other)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _address_range(tensor: torch.Tensor) -> range:
    start = tensor.data_ptr()
    if not tensor.numel():
        return range(start, start)
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last_offset + 1) * tensor.element_size())


def keep_values_from_before_assignments(editor: Editor) -> bool:
    """Clones each old value of a buffer that is used after the buffer is assigned. Says whether any was.

    `self.buffer = x` is traced as a `copy_` at the end of the graph. Unlike the assignment, that copy would
    change the outputs, and the sources of other assignments, that still refer to the old tensor.
    """
    assignments = list(_assignments(editor))
    overwritten = {storage_of(first_input(node).meta["val"]) for node in assignments}
    output = editor.graph.output_node()
    late_uses = [(node, node.args[1]) for node in assignments]
    late_uses += [(output, value) for value in output.all_input_nodes]
    stale_uses = [
        (user, value) for user, value in late_uses if storage_of(value.meta.get("val")) in overwritten
    ]
    for user, value in stale_uses:
        clone = editor.call(assignments[0], aten.clone.default, value)
        if user is output:
            user.replace_input_with(value, clone)
        else:
            user.update_arg(1, clone)
    return bool(stale_uses)


def _assignments(editor: Editor) -> Iterator[Any]:
    """Yields the `copy_` calls that stand for assignments to buffers.

    `torch.export` inserts them after tracing, so their names differ from those of traced calls.
    """
    for node in editor.graph.nodes:
        if aten_op(node) is aten.copy_.default and node.name.startswith("copy__default"):
            yield node


def check_inputs_are_distinct(program: ExportedProgram) -> None:
    """Raises an error if example inputs shared memory in a way that changed the trace.

    If one tensor is given for two inputs, tracing treats the two as one input and leaves the other unused.
    """
    inputs = programs.user_inputs(program)
    by_storage = defaultdict(list)
    examples = tree_leaves(program.example_inputs or ())
    for position, node in enumerate(inputs):
        for value in (node.meta.get("val"), *examples[position : position + 1]):
            by_storage[storage_of(value)].append(node)
    by_storage.pop(None, None)
    for aliases in by_storage.values():
        nodes = list(dict.fromkeys(aliases))
        if len(nodes) < 2:
            continue
        is_one_dropped = any(node.users for node in nodes) and not all(node.users for node in nodes)
        if is_one_dropped or not set(nodes).isdisjoint(written_placeholders(program)):
            raise PtekitError(
                f"the example inputs {' and '.join(node.name for node in nodes)} shared their memory, so "
                "torch.export took them for one. Export with a .clone() of each, or give ptekit the module"
            )
