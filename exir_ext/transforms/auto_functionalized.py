"""Unwraps PyTorch's `auto_functionalized` calls of custom operators that write in place."""

from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.decompose import inline, trace
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, is_getitem, may_alias_input
from ptekit.exir_ext.graph.programs import outputs
from ptekit.exir_ext.torch_internals import UNWRAPPED, set_dialect, wrapped_writes
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def remove_auto_functionalized(editor: Editor) -> None:
    """Calls a custom operator that writes in place directly, not through PyTorch's functional wrapper.

    The operator gets a copy of any tensor whose old value is still needed. The graph stops being functional,
    so this transform runs last.
    """
    for node in editor.calls(*UNWRAPPED):
        for written in _written_tensors(node):
            if not _may_overwrite(editor, node, written):
                _write_to_copy(editor, node, written)
        inline(editor, node, trace(node, UNWRAPPED[node.target]))
        if editor.program.dialect == "ATEN":
            # The edge dialect allows in-place calls already.
            set_dialect(editor.program, is_functional=False)


def _written_tensors(node: Node) -> list[Node]:
    tensors: list[Node] = []
    map_arg([node.kwargs.get(name) for name in wrapped_writes(node)], tensors.append)
    return list(dict.fromkeys(tensors))


def _write_to_copy(editor: Editor, node: Node, tensor: Node) -> None:
    copy = editor.call(node, aten.clone.default, tensor)
    for name in wrapped_writes(node):
        replaced = map_arg(node.kwargs[name], lambda operand: copy if operand is tensor else operand)
        node.update_kwarg(name, replaced)


def _may_overwrite(editor: Editor, node: Node, tensor: Node) -> bool:
    if len(tensor.users) > 1:
        return False
    if tensor.op != "placeholder":
        return not may_alias_input(tensor)
    # An input or a buffer may be overwritten if the program ends by storing this call's result there.
    spec = editor.input_specs[tensor]
    results = zip(editor.program.graph_signature.output_specs, outputs(editor.graph), strict=True)
    return any(
        output.target == (spec.target or tensor.name) and is_getitem(result) and result.args[0] is node
        for output, result in results
    )
