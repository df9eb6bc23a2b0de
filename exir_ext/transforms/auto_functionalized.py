from functools import partial
from typing import Any

import torch
from torch._export.verifier import TrainingIRVerifier
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_dense,
    auto_functionalized_v2_dense,
    get_mutable_args,
)
from torch.fx import Node

from ptekit.exir_ext.graph.decompose import inline, trace
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, is_getitem, may_alias_input
from ptekit.exir_ext.graph.programs import outputs
from ptekit.exir_ext.transforms.transform import Transform

# Each wrapper, and its definition with no copies of its own.
_UNWRAPPED: dict[Any, Any] = {
    torch.ops.higher_order.auto_functionalized: partial(
        auto_functionalized_dense, _only_clone_these_tensors=()
    ),
    torch.ops.higher_order.auto_functionalized_v2: partial(
        auto_functionalized_v2_dense, _only_clone_these_bases=()
    ),
}


@Transform
def remove_auto_functionalized(editor: Editor) -> None:
    """Calls a custom operator that writes in place directly, not through PyTorch's functional wrapper.

    It gets a copy of any tensor whose old value is still needed. The graph stops being functional,
    so this transform runs last.
    """
    for node in editor.calls(*_UNWRAPPED):
        for written in _written(node):
            if not _may_overwrite(editor, node, written):
                _write_to_copy(editor, node, written)
        inline(editor, node, trace(node, _UNWRAPPED[node.target]))
        if editor.program.dialect == "ATEN":
            # The dialect that allows in-place calls. The edge dialect does already.
            editor.program._verifiers = [TrainingIRVerifier]


def _written_arguments(node: Node) -> list[str]:
    wrapped: Any = node.args[0]
    return ["_all_bases"] if "_all_bases" in node.kwargs else get_mutable_args(wrapped)[0]


def _written(node: Node) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg([node.kwargs.get(name) for name in _written_arguments(node)], found.append)
    return list(dict.fromkeys(found))


def _write_to_copy(editor: Editor, node: Node, tensor: Node) -> None:
    copy = editor.call(node, aten.clone.default, tensor)
    for name in _written_arguments(node):
        node.update_kwarg(
            name, torch.fx.node.map_arg(node.kwargs[name], lambda read: copy if read is tensor else read)
        )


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
