"""Keeps a computed tensor alive for a check, through partitioning and through ExecuTorch's passes."""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.fx.node import has_side_effect

from ptekit.exir_ext.checks.terms import Anchored, Input, Source
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, to_edge
from ptekit.exir_ext.graph.provenance import mark, marked
from ptekit.exir_ext.torch_internals import set_inputs_and_outputs

# The key of the mark on a copy that only a check reads.
_COPY = "ptekit_copy_for_a_check"
_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define("anchor(Tensor x, int number) -> ()")
_library.impl("anchor", lambda *_: None, "CompositeExplicitAutograd")
# A no-op that counts as a side effect, so that no pass drops its operand. No backend takes it.
anchor = has_side_effect(torch.ops.ptekit.anchor.default)


def add_anchor(editor: Editor, node: Node, number: int) -> None:
    """Keeps a tensor alive until the end of the method, under this number."""
    has_side_effect(to_edge(anchor))
    output = editor.graph.output_node()
    if node.op == "placeholder":
        # State cannot stay in a delegate if the CPU uses it directly, so a view of it is anchored.
        node = editor.call(output, aten.unsqueeze.default, node, 0)
    with editor.graph.inserting_before(output):
        editor.graph.call_function(anchor, (node, number)).meta["val"] = None


def return_anchored(edge: ExportedProgram, copied_inputs: Sequence[Input], *, copies: bool) -> list[Source]:
    """Makes each anchored tensor an extra output of an edge program, and lists those outputs.

    Where a method's inputs and outputs stay on a device, the CPU can read only copies of them. With `copies`,
    the extra outputs are such copies. `copied_inputs` are copied too, before any other call.
    """
    anchors = [node for node in edge.graph.nodes if aten_op(node) is anchor]
    if not (anchors or copied_inputs):
        return []
    editor = Editor(edge)
    first_call = next(node for node in edge.graph.nodes if node.op != "placeholder")
    tensors: dict[Source, Node] = {}
    for source in copied_inputs:
        tensors[source] = _copy(editor, first_call, programs.user_inputs(edge)[source.position])
    for node in anchors:
        tensor = _copy(editor, node, first_input(node)) if copies else first_input(node)
        tensors[Anchored(arguments(node)["number"])] = tensor
        edge.graph.erase_node(node)

    edge.graph.output_node().args = ((*programs.outputs(edge.graph), *tensors.values()),)
    added = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in tensors.values()]
    old = edge.graph_signature
    signature = ExportGraphSignature(old.input_specs, [*old.output_specs, *added])
    set_inputs_and_outputs(edge, signature, edge.state_dict, edge.constants)
    editor.commit()
    return list(tensors)


def is_copy_for_a_check(node: Node) -> bool:
    return marked(node, _COPY) is not None


def _copy(editor: Editor, before: Node, tensor: Node) -> Node:
    copy = editor.call(before, aten.clone.default, tensor)
    mark(copy, _COPY, "")
    return copy
