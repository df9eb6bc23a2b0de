"""Keeps dynamic sizes from crossing the boundary of a delegate that passes only tensors."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ptekit.exir_ext.partition.grouping import Step
from ptekit.exir_ext.verdict import Verdict

# The verdicts on the copies of a size that are inside a partition, and outside any.
_INSIDE = Verdict(True, "a size is computed where it is read")
_OUTSIDE = Verdict(False, "a size is computed where it is read")
_BEFORE = Verdict(False, "the CPU computes this number before the partition that needs it")


def recompute_sizes(graph: Graph, steps: list[Step], verdicts: dict[Node, Verdict]) -> list[Step]:
    """Gives each partition, and the outer program, its own copy of the sizes that it uses."""
    # The nodes that compute sizes, each with its position in the graph.
    originals = {node: position for position, node in enumerate(graph.nodes) if _is_derived_size(node)}
    if not originals:
        return steps

    def with_sizes(nodes: list[Node], copies: dict[Node, Node], verdict: Verdict) -> list[Node]:
        ordered: list[Node] = []
        for node in nodes:
            if node in originals:
                continue
            for size in _not_yet_copied(node, originals, copies):
                # The copy goes next to the original, which comes before all of its users.
                with graph.inserting_before(size):
                    copies[size] = graph.node_copy(size, lambda operand: copies.get(operand, operand))
                verdicts[copies[size]] = verdict
                ordered.append(copies[size])
            for operand in node.all_input_nodes:
                if operand in copies:
                    node.replace_input_with(operand, copies[operand])
            ordered.append(node)
        return ordered

    outer_copies: dict[Node, Node] = {}
    new_steps: list[Step] = []
    for step in steps:
        if isinstance(step, list):
            new_steps.append(with_sizes(step, {}, _INSIDE))
        else:
            new_steps += with_sizes([step], outer_copies, _OUTSIDE)
    for node in reversed(originals):
        del verdicts[node]
        graph.erase_node(node)
    return new_steps


def _not_yet_copied(node: Node, originals: dict[Node, int], copies: dict[Node, Node]) -> list[Node]:
    """Returns the sizes that a node needs, directly or not, and that have no copy, in the graph's order."""
    needed: set[Node] = set()
    pending = [node]
    while pending:
        for operand in pending.pop().all_input_nodes:
            if operand in originals and operand not in copies and operand not in needed:
                needed.add(operand)
                pending.append(operand)
    return sorted(needed, key=originals.__getitem__)


def sizes_at_boundaries(partitions: list[list[Node]]) -> list[Node]:
    """Returns the calls in partitions that use a size from outside, or produce one that is used outside."""
    partition_of = {node: number for number, nodes in enumerate(partitions) for node in nodes}
    crossing = []
    for node, number in partition_of.items():
        linked_by_size = list(filter(_is_number, node.all_input_nodes))
        if _is_number(node):
            linked_by_size += node.users
        if any(partition_of.get(other) != number for other in linked_by_size):
            crossing.append(node)
    return crossing


def sizes_to_compute_first(verdicts: dict[Node, Verdict]) -> dict[Node, Verdict]:
    """Refuses the arithmetic on inputs' sizes that a refused step, such as a `ceil`, needs for a partition.

    The CPU then computes the whole number before the partition, which would otherwise be cut in two.
    """
    from_inputs: dict[Node, None] = {}
    for node in filter(_is_derived_size, verdicts):
        if all(operand in from_inputs or operand.op == "placeholder" for operand in node.all_input_nodes):
            from_inputs[node] = None
    for_partitions: set[Node] = set()
    outside: set[Node] = set()
    for node in reversed(from_inputs):
        users = [user for user in node.users if user in verdicts]
        if any(
            user in for_partitions or (verdicts[user].accepted and not _is_number(user)) for user in users
        ):
            for_partitions.add(node)
            if not verdicts[node].accepted or not outside.isdisjoint(users):
                outside.add(node)
    return {node: _BEFORE for node in from_inputs if node in outside and verdicts[node].accepted}


def touches_sizes(node: Node) -> bool:
    return any(map(_is_number, (node, *node.all_input_nodes)))


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def _is_derived_size(node: Node) -> bool:
    """Says whether a node computes a number from the shapes of tensors alone."""
    return node.op == "call_function" and _is_number(node) and not free_unbacked_symbols(node.meta["val"])
