"""Follows float values backwards through a graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch.fx import Graph, GraphModule, Node

from ptekit.exir_ext.graph.programs import tensors_of

EQUALITIES = frozenset({"eq", "ne", "not_equal"})
COMPARISONS = EQUALITIES | {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
MATMULS_AND_CONVOLUTIONS = frozenset(
    {"linear", "bilinear", "mm", "addmm", "bmm", "baddbmm", "matmul", "einsum", "tensordot"}
    | {"convolution", "conv1d", "conv2d", "conv3d"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)


def is_float(node: Node) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors_of(node))


def float_inputs(node: Node) -> list[Node]:
    return list(filter(is_float, node.all_input_nodes))


def calls_where(graph: Graph, condition: Callable[[Node], bool]) -> Iterator[Node]:
    """Yields the calls that meet the condition, and the control flow that has such a call inside."""
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if condition(node) or any(any(calls_where(body, condition)) for body in _bodies(node)):
            yield node


def _bodies(node: Node) -> list[Graph]:
    owner = node.graph.owning_module
    attributes = (operand for operand in node.all_input_nodes if operand.op == "get_attr")
    values = (getattr(owner, str(attribute.target), None) for attribute in attributes)
    return [value.graph for value in values if isinstance(value, GraphModule)]


def floats_before(
    ends: Iterable[Node], state: Mapping[Node, Node], passes: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """Returns the float nodes that the operands of `ends` depend on, also through state from an earlier run.

    The search leaves out a node that `passes` rejects, and does not go beyond it.
    """
    reached: set[Node] = set()
    pending = [operand for end in ends for operand in float_inputs(end)]
    while pending:
        node = pending.pop()
        if node not in reached and passes(node):
            reached.add(node)
            pending += [state[node]] if node in state else float_inputs(node)
    return reached
