"""Rewrites matmuls with a transposed weight as linear layers."""

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def addmm_to_linear(editor: Editor) -> None:
    """Replaces `mm(x, wᵀ)` by `linear(x, w)`, and `addmm(b, x, wᵀ)` by `linear(x, w, b)`.

    An addmm stays if it scales by alpha or beta, or if `b` is not one value per output column.
    """
    for node in editor.calls(aten.mm.default, aten.addmm.default):
        args = arguments(node)
        is_addmm = "mat1" in args
        x = args["mat1"] if is_addmm else args["self"]
        bias = args["self"] if is_addmm else None
        transposed = args["mat2"]
        if not _is_transpose(editor, transposed) or (args.get("alpha", 1), args.get("beta", 1)) != (1, 1):
            continue
        if bias is None or _is_row(bias, node):
            linear = editor.call(node, aten.linear.default, x, first_input(transposed), bias)
            absorb(linear, transposed)
            editor.replace(node, linear)


def _is_transpose(editor: Editor, node: Node) -> bool:
    if editor.is_call(node, aten.permute.default):
        return [axis % 2 for axis in arguments(node)["dims"]] == [1, 0]
    if editor.is_call(node, aten.transpose.int):
        return arguments(node)["dim0"] % 2 != arguments(node)["dim1"] % 2
    return editor.is_call(node, aten.t.default, aten.numpy_T.default)


def _is_row(bias: Node, matmul: Node) -> bool:
    # Sizes are compared as text, because comparing symbolic sizes would add a guard.
    return [str(size) for size in bias.meta["val"].shape] == [str(matmul.meta["val"].shape[1])]
