import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, first_input, set_arguments
from ptekit.exir_ext.transforms.transform import Transform

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@Transform
def remove_local_scalar_dense(editor: Editor) -> None:
    """Lets arithmetic on `t.item()` read `t` itself, so that the value need not visit the host.

    The call stays for readers that need a number, such as sizes and indices.
    """
    for node in editor.calls(aten._local_scalar_dense.default, aten.item.default):
        readers = [user for user in node.users if _can_read_tensor(editor, user, node)]
        if not readers:
            continue
        tensor = first_input(node)
        if tensor.meta["val"].dim() > 0:
            # Only a tensor of rank 0 broadcasts and promotes as a number does.
            tensor = editor.call(node, aten.view.default, tensor, [])
        for reader in readers:
            set_arguments(reader, other=tensor)
        if not node.users:
            editor.erase(node)


def _can_read_tensor(editor: Editor, user: Node, number: Node) -> bool:
    if not editor.is_call(user, *_ARITHMETIC):
        return False
    args = arguments(user)
    if args["other"] is not number or not isinstance(args["self"], Node):
        return False
    left, right = args["self"].meta["val"], first_input(number).meta["val"]
    if not isinstance(left, torch.Tensor) or right.dtype == torch.bool:
        return False
    # A number and a tensor promote alike only while the other operand decides the type.
    decides = left.dim() > 0 and (left.is_floating_point() or not right.is_floating_point())
    return left.dtype == right.dtype or (decides and left.dtype != torch.bool and not right.is_complex())
