"""Keeps a value in its tensor where the model takes it out with `.item()` only for arithmetic."""

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, first_input, set_arguments
from ptekit.exir_ext.transforms.transform import Transform

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@Transform
def remove_local_scalar_dense(editor: Editor) -> None:
    """Makes arithmetic on `t.item()` use `t` itself, so that the value need not be copied to the host.

    The call stays for users that need a number, such as sizes and indices.
    """
    for node in editor.calls(aten._local_scalar_dense.default, aten.item.default):
        arithmetic = [user for user in node.users if _can_use_tensor(editor, user, node)]
        if not arithmetic:
            continue
        tensor = first_input(node)
        if tensor.meta["val"].dim() > 0:
            # Only a tensor of rank 0 broadcasts and promotes as a number does.
            tensor = editor.call(node, aten.view.default, tensor, [])
        for user in arithmetic:
            set_arguments(user, other=tensor)
        if not node.users:
            editor.erase(node)


def _can_use_tensor(editor: Editor, user: Node, number: Node) -> bool:
    if not editor.is_call(user, *_ARITHMETIC):
        return False
    args = arguments(user)
    if args["other"] is not number or not isinstance(args["self"], Node):
        return False
    left = args["self"].meta["val"]
    right = first_input(number).meta["val"]
    if not isinstance(left, torch.Tensor) or right.dtype == torch.bool:
        return False
    # A number and a tensor promote alike only while the other operand decides the type.
    decides_dtype = left.dim() > 0 and (left.is_floating_point() or not right.is_floating_point())
    return left.dtype == right.dtype or (
        decides_dtype and left.dtype != torch.bool and not right.is_complex()
    )
