"""Recognizes an RMS norm that a model writes out."""

from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def fuse_rms_norm(editor: Editor) -> None:
    """Replaces `x * rsqrt(mean(x², -1, keepdim=True) + eps)` by `rms_norm`.

    A multiplication by a constant row after it becomes the norm's weight. The edge dialect has no such
    operator, and is left alone.
    """
    if editor.program.dialect == "EDGE":
        return
    for product in editor.calls(aten.mul.Tensor):
        for x, factor in (product.args, product.args[::-1]):
            if match := _inverse_rms(editor, factor, x):
                eps, steps = match
                _fuse(editor, product, x, eps, steps)
                break


def _inverse_rms(editor: Editor, root: Any, x: Any) -> tuple[float, list[Node]] | None:
    """Returns the epsilon and the nodes that compute `root`, if that is the inverse RMS of `x`."""
    if not isinstance(x, Node) or not editor.is_call(root, aten.rsqrt.default):
        return None
    shifted = first_input(root)
    if not editor.is_call(shifted, aten.add.Tensor):
        return None
    mean, eps, alpha = arguments(shifted).values()
    if not editor.is_call(mean, aten.mean.dim) or not isinstance(eps, float) or alpha != 1:
        return None
    square, axes, keepdim, dtype = arguments(mean).values()
    is_power = editor.is_call(square, aten.pow.Tensor_Scalar) and square.args == (x, 2)
    is_product = editor.is_call(square, aten.mul.Tensor) and square.args == (x, x)
    if not (is_power or is_product) or not keepdim or dtype is not None:
        return None
    shape = x.meta["val"].shape
    is_last_axis = shape and isinstance(shape[-1], int) and list(axes or ()) in ([-1], [len(shape) - 1])
    return (eps, [square, mean, shifted, root]) if is_last_axis else None


def _fuse(editor: Editor, result: Node, x: Any, eps: float, steps: list[Node]) -> None:
    value = x.meta["val"]
    weight = None
    # Models cast back to their own dtype here, which in float32 does nothing.
    for cast in [user for user in result.users if editor.is_call(user, *CASTS)]:
        if cast.meta["val"].dtype == result.meta["val"].dtype and cast.users:
            editor.replace(cast, result)
    users = list(result.users)
    if len(users) == 1 and editor.is_call(users[0], aten.mul.Tensor):
        scaled = users[0]
        row = next((operand for operand in scaled.all_input_nodes if operand in editor.constants), None)
        if row and row.meta["val"].shape == value.shape[-1:] and row.meta["val"].dtype == value.dtype:
            steps = [*steps, result]
            result = scaled
            weight = row
    fused = editor.call(result, aten.rms_norm.default, x, [value.shape[-1]], weight, eps)
    absorb(fused, *steps)
    editor.replace(result, fused)
