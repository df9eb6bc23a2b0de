"""Moves the calls that `graph/branches.py` inlined back into branches, so that only one of them runs."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ptekit.exir_ext.graph.branches import Region, cond, regions
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten_op, is_getitem
from ptekit.exir_ext.graph.provenance import inherit
from ptekit.exir_ext.torch_internals import is_contiguous


def gather_branches(program: ExportedProgram) -> None:
    """Puts the nodes in the order in which they will be emitted, with each branch just before its `cond`."""
    region_of = regions(program.graph)
    for call in reversed(_conds(program.graph)):
        for side in (True, False):
            for node in _nodes_in(program.graph, region_of, call, side):
                call.prepend(node)


def outline_branches(edge: ExportedProgram) -> None:
    """Replaces each call of `ptekit.cond` by one of `torch.cond`."""
    calls = _conds(edge.graph)
    if not calls:
        return
    editor = Editor(edge)
    region_of = regions(edge.graph)
    # An inner call comes before the one around it.
    for call in calls:
        known = set(edge.graph.nodes)
        _outline(editor, call, region_of)
        region_of |= {node: region_of.get(call, ()) for node in edge.graph.nodes if node not in known}
    editor.commit()


def _conds(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if aten_op(node) is cond]


def _nodes_in(graph: Graph, region_of: dict[Node, Region], call: Node, side: bool) -> list[Node]:
    return [node for node in graph.nodes if (call, side) in region_of.get(node, ())]


def _outline(editor: Editor, call: Node, region_of: dict[Node, Region]) -> None:
    module = editor.program.graph_module
    arguments: Any = call.args
    predicate, if_true, if_false = arguments
    true_nodes = _nodes_in(editor.graph, region_of, call, True)
    false_nodes = _nodes_in(editor.graph, region_of, call, False)
    inside = [*true_nodes, *false_nodes]
    used = [*(operand for node in inside for operand in node.all_input_nodes), *if_true, *if_false]
    operands = list(dict.fromkeys(used).keys() - inside)
    operands.sort(key=used.index)

    attributes = []
    for side, nodes, results in (("true", true_nodes, if_true), ("false", false_nodes, if_false)):
        name = f"{call.name}_{side}"
        module.add_module(name, _branch(editor, call, operands, nodes, results))
        with editor.graph.inserting_before(call):
            attributes.append(editor.graph.get_attr(name))
    call.target = torch.ops.higher_order.cond
    call.args = (predicate, *attributes, operands)
    for node in reversed(inside):
        editor.graph.erase_node(node)
        if node.op == "get_attr":
            module.delete_submodule(str(node.target))


def _branch(
    editor: Editor, call: Node, operands: list[Node], nodes: list[Node], results: list[Node]
) -> GraphModule:
    graph = Graph()
    copies = {}
    for number, operand in enumerate(operands):
        copies[operand] = graph.placeholder(f"operand_{number}")
        copies[operand].meta["val"] = operand.meta["val"]
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    output = graph.output(())
    inherit(output, call)
    returned: list[Node] = []
    for result in map(copies.__getitem__, results):
        # The branches must agree on their results' strides, and return no tensor of their caller's.
        if result.op == "placeholder" or result in returned or not is_contiguous(result.meta["val"]):
            result = _copy(editor.within(graph), output, result)
        returned.append(result)
    output.args = (returned,)
    return GraphModule(editor.program.graph_module, graph)


def copy_results_of_branches(edge: ExportedProgram) -> None:
    """Copies the results of each `torch.cond` out of its branches' memory, as soon as it has run.

    ExecuTorch plans all control flow in one stretch of memory, so the next `cond` would overwrite them.
    """
    editor = None
    for module in edge.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            editor = editor or Editor(edge)
            _copy_results(editor.within(module.graph), call)
            module.recompile()
    if editor:
        editor.commit()


def _copy_results(editor: Editor, call: Node) -> None:
    for result in [user for user in call.users if is_getitem(user) and torch.is_tensor(user.meta["val"])]:
        users = list(result.users)
        call.append(result)
        copy = _copy(editor, result.next, result)
        inherit(copy, call)
        for user in users:
            user.replace_input_with(result, copy)


def _copy(editor: Editor, before: Node, tensor: Node) -> Node:
    order = list(range(tensor.meta["val"].dim()))
    return editor.call(before, torch.ops.dim_order_ops._clone_dim_order.default, tensor, dim_order=order)
