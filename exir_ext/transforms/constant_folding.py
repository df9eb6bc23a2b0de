from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.editor import Editor, is_removable
from ptekit.exir_ext.graph.operators import aten_op, is_getitem
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform

# Folding may turn int8 weights into float32, and make small tables, but must not bloat the file.
_GROWTH_FACTOR = 4
_GROWTH_BYTES = 4 << 20
_WORTH_A_NOTE = 1024
# The meta key of a constant that was bytes in the model, and is wider now.
WIDENED = "ptekit_widened"


@Transform
def fold_constants(editor: Editor) -> None:
    """Computes at export whatever depends on constants alone.

    Left alone are random and uninitialised tensors, operators outside ATen (such as dequantization),
    results far larger than their inputs, and the calls that yield the program's outputs.
    """
    for node in list(editor.graph.nodes):
        if is_erased(node) or not _is_foldable(editor, node):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), editor.constants.__getitem__)
        with torch.no_grad():
            value = node.target(*args, **kwargs)
        widens = _widens_integers(editor, node)
        for result in _results(node):
            tensor = value[result.args[1]] if is_getitem(result) else value
            folded = editor.add_constant(_storable(tensor), result.name)
            if widens:
                folded.meta[WIDENED] = True
            editor.replace(result, folded)


def _widens_integers(editor: Editor, node: Node) -> bool:
    def is_bytes(read: Node) -> bool:
        value = editor.constants[read]
        return value.dtype in (torch.int8, torch.uint8) and value.numel() >= _WORTH_A_NOTE

    return tensors_of(node)[0].element_size() > 1 and any(
        WIDENED in read.meta or is_bytes(read) for read in node.all_input_nodes
    )


def _results(node: Node) -> list[Node]:
    return [node] if isinstance(node.meta["val"], torch.Tensor) else list(node.users)


def _is_foldable(editor: Editor, node: Node) -> bool:
    op = aten_op(node)
    if not isinstance(op, OpOverload) or not all(read in editor.constants for read in node.all_input_nodes):
        return False
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__:
        return False
    tensors = tensors_of(node)
    if not tensors or not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
        return False
    if not is_removable(node) or any(
        user.op == "output" for result in _results(node) for user in result.users
    ):
        return False
    read = _bytes(editor.constants[read] for read in node.all_input_nodes)
    return _bytes(tensors) <= _GROWTH_FACTOR * read + _GROWTH_BYTES


def _bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """A file holds dense tensors: not the views that `permute`, `slice` and `expand` return."""
    if tensor.is_contiguous(memory_format=torch.channels_last) and tensor.dim() == 4:
        return tensor.detach()
    return tensor.detach().contiguous()
