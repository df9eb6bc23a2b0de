"""Queries on a whole ExportedProgram, and copies of one that share its weights."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.executorch_internals import KEEP_INITIAL_VALUE
from ptekit.exir_ext.graph.provenance import descent_from
from ptekit.exir_ext.offload.lazy_tensor import LazyTensor, in_memory
from ptekit.exir_ext.torch_internals import set_inputs_and_outputs, with_graph

WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def input_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    """Maps each placeholder, in order, to its entry in the signature."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    return dict(zip(placeholders, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for node, spec in input_specs(program).items() if spec.kind == InputKind.USER_INPUT]


def example_leaves(program: ExportedProgram) -> list[Any] | None:
    """Returns the example's value for each user input, if the program came with an example."""
    if program.example_inputs is None:
        return None
    args, kwargs = program.example_inputs
    order = program.call_spec.in_spec.child(1).context
    leaves = tree_leaves((args, [kwargs[name] for name in order]))
    return leaves if len(leaves) == len(user_inputs(program)) else None


def outputs(graph: Graph) -> list[Any]:
    return list(cast(Iterable[Any], graph.output_node().args[0]))


def mutated_weights(program: ExportedProgram) -> list[Node]:
    """Returns the placeholders of the buffers and parameters that a functional program mutates."""
    signature = program.graph_signature
    targets = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    return [node for node, spec in input_specs(program).items() if spec.target in targets]


def keep_initial_values(program: ExportedProgram) -> None:
    """Makes ExecuTorch store the initial contents of mutated buffers, and not only their shapes."""
    for node in mutated_weights(program):
        node.meta[KEEP_INITIAL_VALUE] = True


def weights(program: ExportedProgram) -> dict[Node, torch.Tensor]:
    """Maps each weight's placeholder to its value. For a mutated weight, that is the initial value."""
    stored: dict[Any, Any] = {**program.constants, **program.state_dict}
    return {
        node: stored[spec.target] for node, spec in input_specs(program).items() if spec.kind in WEIGHT_KINDS
    }


def constants(program: ExportedProgram) -> dict[Node, torch.Tensor]:
    """Maps the placeholder of each weight that a functional program never mutates to its value."""
    mutated = set(mutated_weights(program))
    return {node: value for node, value in weights(program).items() if node not in mutated}


def read_lazy_weights(methods: Iterable[ExportedProgram]) -> None:
    """Replaces each weight that is still in its checkpoint with a copy in memory. Tied weights stay tied."""
    copies: dict[torch.Tensor, torch.Tensor] = {}

    def read(weight: Any) -> Any:
        if not isinstance(weight, LazyTensor):
            return weight
        if weight not in copies:
            values = in_memory(weight)
            copies[weight] = torch.nn.Parameter(values) if isinstance(weight, torch.nn.Parameter) else values
        return copies[weight]

    for program in methods:
        state_dict = {name: read(weight) for name, weight in program.state_dict.items()}
        others = {name: read(weight) for name, weight in program.constants.items()}
        set_inputs_and_outputs(program, program.graph_signature, state_dict, others)


def varying_nodes(program: ExportedProgram) -> set[Node]:
    """Returns the user's inputs, the state, and every node that is computed from them."""
    varying = input_specs(program).keys() - constants(program).keys()
    for node in program.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return varying


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Returns the fake tensors that stand for a node's results."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def tensors_around(node: Node) -> list[torch.Tensor]:
    """Returns the fake tensors of a call's results and of its operands."""
    return [tensor for value in (node, *node.all_input_nodes) for tensor in tensors_of(value)]


def depends_on_data(node: Node) -> bool:
    """Says whether a call gives a size or a number that its operands' shapes do not determine."""
    return bool(node.meta.get("unbacked_bindings"))


def is_static(node: Node) -> bool:
    """Says whether none of a node's inputs has a symbolic size, or is one."""
    values = tree_leaves([operand.meta.get("val") for operand in node.all_input_nodes])
    return not any(
        isinstance(size, torch.SymInt) for value in values for size in getattr(value, "shape", [value])
    )


def graphs(program: ExportedProgram) -> Iterable[Graph]:
    """Yields the main graph, and then the bodies of its control flow."""
    return (module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule))


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy whose main graph can be edited. Weights are shared, since no edit writes to one."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in program.graph.nodes:
        copies[node] = copy_node(graph, node, copies)
        if node.op not in ("placeholder", "output"):
            copies[node].meta["from_node"] = node.meta.get("from_node") or descent_from(node)
    return with_graph(program, graph, copy_signature(program))


def copy_node(graph: Graph, node: Node, copies: Mapping[Node, Node]) -> Node:
    """Copies a node into another graph under the same name. `copies` maps its inputs to their copies."""
    copied = graph.node_copy(node, copies.__getitem__)
    # The signature refers to nodes by name, and a new graph would rename one that is named like a builtin,
    # such as `input`.
    copied.name = node.name
    return copied


def copy_signature(program: ExportedProgram) -> Any:
    """Returns a copy of a program's signature whose specs can be edited."""

    def copy_spec(spec: Any) -> Any:
        copied = copy.copy(spec)
        copied.arg = copy.copy(spec.arg)
        return copied

    signature = program.graph_signature
    return type(signature)(
        [copy_spec(spec) for spec in signature.input_specs],
        [copy_spec(spec) for spec in signature.output_specs],
    )
