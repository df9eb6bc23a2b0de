"""Groups accepted nodes into the fewest partitions that leave no cycle."""

from collections import defaultdict
from collections.abc import Container

from torch.fx import Graph, Node

# A node that stays in the outer program, or the nodes of one partition.
Step = Node | list[Node]


def schedule(graph: Graph, accepted: Container[Node], followers: Container[Node] = ()) -> list[Step]:
    """The graph in an order that can run, with accepted nodes gathered. Linear in its size.

    A node's round is the most times that any path to it leaves the accepted nodes. Each round runs
    its refused nodes, then its accepted ones as one partition. No grouping has fewer partitions,
    since a path that leaves a partition can never return to it. A follower reads only
    constants, and goes just before its one reader.
    """
    rounds: dict[Node, int] = {}
    outside: dict[int, list[Node]] = defaultdict(list)
    inside: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in followers:
            rounds[node] = 0
        if node.op == "output" or node in followers:
            continue
        is_inside = node in accepted
        rounds[node] = max(
            (rounds[read] + (read in accepted and not is_inside) for read in node.all_input_nodes), default=0
        )
        (inside if is_inside else outside)[rounds[node]] += [
            *(read for read in node.all_input_nodes if read in followers),
            node,
        ]

    steps: list[Step] = []
    for number in range(max(rounds.values(), default=0) + 1):
        steps += outside[number]
        if inside[number]:
            steps.append(inside[number])
    return [*steps, graph.output_node()]
