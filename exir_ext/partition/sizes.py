"""Keeps dynamic sizes from crossing the boundary of a delegate that passes only tensors."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ptekit.exir_ext.partition.grouping import Step
from ptekit.exir_ext.verdict import Verdict

_INSIDE = Verdict(True, "a size is computed where it is read")
_OUTSIDE = Verdict(False, "a size is computed where it is read")


def recompute_sizes(graph: Graph, steps: list[Step], verdicts: dict[Node, Verdict]) -> list[Step]:
    """Gives each partition, and the outer program, its own copy of the sizes that it reads."""
    outer: dict[Node, Node] = {}

    def with_sizes(nodes: list[Node], copies: dict[Node, Node], verdict: Verdict) -> list[Node]:
        ordered: list[Node] = []

        for node in (node for node in nodes if node not in originals):
            for size in _not_yet_copied(node, originals, copies):
                # Next to the original, which comes before all of its readers.
                with graph.inserting_before(size):
                    copies[size] = graph.node_copy(size, lambda read: copies.get(read, read))
                verdicts[copies[size]] = verdict
                ordered.append(copies[size])
            for read in filter(copies.__contains__, node.all_input_nodes):
                node.replace_input_with(read, copies[read])
            ordered.append(node)
        return ordered

    originals = {node: position for position, node in enumerate(graph.nodes) if _is_derived_size(node)}
    if not originals:
        return steps
    result: list[Step] = []
    for step in steps:
        result += (
            [with_sizes(step, {}, _INSIDE)] if isinstance(step, list) else with_sizes([step], outer, _OUTSIDE)
        )
    for node in reversed(originals):
        del verdicts[node]
        graph.erase_node(node)
    return result


def _not_yet_copied(node: Node, originals: dict[Node, int], copies: dict[Node, Node]) -> list[Node]:
    """The sizes that a node needs, directly or not, in the graph's order."""
    found: set[Node] = set()
    pending = [node]
    while pending:
        reads = {read for read in pending.pop().all_input_nodes if read in originals and read not in copies}
        pending += reads - found
        found |= reads
    return sorted(found, key=originals.__getitem__)


def sizes_at_boundaries(partitions: list[list[Node]]) -> list[Node]:
    """The calls in partitions that read a size from outside, or make one that is read outside."""
    homes = {node: number for number, nodes in enumerate(partitions) for node in nodes}
    return [
        node
        for node, home in homes.items()
        for other in (*filter(_is_number, node.all_input_nodes), *(node.users if _is_number(node) else ()))
        if homes.get(other) != home
    ]


def touches_sizes(node: Node) -> bool:
    return any(map(_is_number, (node, *node.all_input_nodes)))


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def _is_derived_size(node: Node) -> bool:
    """Whether it follows from the shapes of tensors alone."""
    return node.op == "call_function" and _is_number(node) and not free_unbacked_symbols(node.meta["val"])
