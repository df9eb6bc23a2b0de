"""Groups accepted nodes into the fewest partitions that leave no cycle."""

from collections import defaultdict
from collections.abc import Container, Mapping

from torch.fx import Graph, Node

from ptekit.exir_ext.graph.branches import Region

# A node that stays in the outer program, or the nodes of one partition.
Step = Node | list[Node]


def schedule(graph: Graph, accepted: Container[Node], followers: Container[Node] = ()) -> list[Step]:
    """Returns the graph in a topological order, with the accepted nodes grouped. It takes linear time.

    A node's round is the most times that any path to it leaves the accepted nodes. Each round runs
    its refused nodes, then its accepted ones as one partition. No grouping has fewer partitions,
    since a path that leaves a partition can never return to it. A follower uses only
    constants, and goes just before its one user.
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
        rounds[node] = 0
        for operand in node.all_input_nodes:
            leaves_partition = operand in accepted and not is_inside
            earliest = rounds[operand] + 1 if leaves_partition else rounds[operand]
            rounds[node] = max(rounds[node], earliest)
        group = inside[rounds[node]] if is_inside else outside[rounds[node]]
        group += [operand for operand in node.all_input_nodes if operand in followers]
        group.append(node)

    steps: list[Step] = []
    for number in range(max(rounds.values(), default=0) + 1):
        steps += outside[number]
        if inside[number]:
            steps.append(inside[number])
    return [*steps, graph.output_node()]


def split_by_branch(
    steps: list[Step], regions: Mapping[Node, Region], followers: Container[Node]
) -> list[Step]:
    """Gives each branch of `torch.cond` partitions of its own.

    A value leaves a branch only through the `cond`, which no partition has. So outer regions can run first.
    """
    split: list[Step] = []
    for step in steps:
        if isinstance(step, Node):
            split.append(step)
            continue
        by_region: dict[Region, list[Node]] = defaultdict(list)
        for node in step:
            leader = next(iter(node.users)) if node in followers else node
            by_region[regions.get(leader, ())].append(node)
        split += [by_region[region] for region in sorted(by_region, key=len)]
    return split
