import operator
import random
import sys

import pytest
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from ptekit.exir_ext.partition.grouping import schedule


def random_graph(rng, size):
    graph = Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(size):
        nodes.append(graph.call_function(operator.add, tuple(rng.choices(nodes[-8:], k=2))))
    graph.output([node for node in nodes if not node.users])
    share = rng.random()
    return graph, {node for node in nodes[1:] if rng.random() < share}


@pytest.mark.parametrize("seed", range(100))
def test_steps_can_run_in_order_and_are_no_more_than_upstreams(seed):
    graph, accepted = random_graph(random.Random(seed), 30)
    steps = schedule(graph, accepted)

    done = set()
    for step in steps:
        for node in [step] if isinstance(step, Node) else step:
            assert done.issuperset(node.all_input_nodes)
            assert (node in accepted) == isinstance(step, list)
            done.add(node)
    assert done == set(graph.nodes)

    # ExecuTorch's own partitioners group with this.
    support = create_op_support(lambda _, node: node in accepted)
    upstream = CapabilityBasedPartitioner(
        GraphModule(torch.nn.Module(), graph), support, True
    ).propose_partitions()
    assert sum(isinstance(step, list) for step in steps) <= len(upstream)


def test_work_grows_in_step_with_the_graph():
    def function_calls(size):
        graph, _ = random_graph(random.Random(0), size)
        alternating, events = set(list(graph.nodes)[1:-1:2]), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            schedule(graph, alternating)
        finally:
            sys.setprofile(None)
        return len(events)

    assert function_calls(10_000) < 11 * function_calls(1_000)
