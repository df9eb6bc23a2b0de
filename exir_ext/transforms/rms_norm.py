from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def fuse_rms_norm(editor: Editor) -> None:
    """`x * rsqrt(mean(x², -1, keepdim=True) + eps)`, and a product with a constant row, become `rms_norm`.

    The edge dialect has no such operator, and is left alone.
    """
    for product in editor.calls(aten.mul.Tensor) if editor.program.dialect != "EDGE" else ():
        for x, factor in (product.args, product.args[::-1]):
            if found := _inverse_rms(editor, factor, x):
                _fuse(editor, product, x, *found)
                break


def _inverse_rms(editor: Editor, root: Any, x: Any) -> tuple[float, list[Node]] | None:
    """If `root` is x's inverse root mean square: its epsilon, and the nodes that compute it."""
    if not (
        editor.is_call(root, aten.rsqrt.default)
        and editor.is_call(shifted := first_input(root), aten.add.Tensor)
    ):
        return None
    mean, eps, alpha = arguments(shifted).values()
    if not (
        editor.is_call(mean, aten.mean.dim) and isinstance(eps, float) and alpha == 1 and isinstance(x, Node)
    ):
        return None
    square, axes, keepdim, dtype = arguments(mean).values()
    is_square = (editor.is_call(square, aten.pow.Tensor_Scalar) and square.args == (x, 2)) or (
        editor.is_call(square, aten.mul.Tensor) and square.args == (x, x)
    )
    if not is_square or not keepdim or dtype is not None:
        return None
    shape = x.meta["val"].shape
    is_last_axis = shape and isinstance(shape[-1], int) and list(axes or ()) in ([-1], [len(shape) - 1])
    return (eps, [square, mean, shifted, root]) if is_last_axis else None


def _fuse(editor: Editor, result: Node, x: Any, eps: float, steps: list[Node]) -> None:
    value, weight = x.meta["val"], None
    # Models cast back to their own dtype here, which in float32 does nothing.
    for cast in [user for user in result.users if editor.is_call(user, *CASTS)]:
        if cast.meta["val"].dtype == result.meta["val"].dtype and cast.users:
            editor.replace(cast, result)
    if len(result.users) == 1 and editor.is_call(scaled := next(iter(result.users)), aten.mul.Tensor):
        other = next((read for read in scaled.all_input_nodes if read in editor.constants), None)
        if other and (other.meta["val"].shape, other.meta["val"].dtype) == (value.shape[-1:], value.dtype):
            steps, result, weight = [*steps, result], scaled, other
    fused = editor.call(result, aten.rms_norm.default, x, [value.shape[-1]], weight, eps)
    absorb(fused, *steps)
    editor.replace(result, fused)
