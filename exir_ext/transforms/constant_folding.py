"""Computes at export time the calls that depend on constants alone."""

from collections.abc import Iterable

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.editor import Editor, is_removable
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, is_getitem
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform

# Folding may turn int8 weights into float32, and make small tables, but must not bloat the file.
_GROWTH_FACTOR = 4
_GROWTH_BYTES = 4 << 20
# The report notes that 8-bit integers were widened only if there are at least this many.
_WORTH_A_NOTE = 1024
# The meta key of a constant that the model holds in 8-bit integers, and that the file holds in a wider dtype.
WIDENED = "ptekit_widened"


@Transform
def fold_constants(editor: Editor) -> None:
    """Computes at export time whatever depends on constants alone.

    It leaves alone random and uninitialized tensors, operators outside ATen (such as dequantization), results
    far larger than their inputs, and the calls that produce the program's outputs.
    """
    for node in list(editor.graph.nodes):
        if not is_erased(node) and (branch := _only_branch(editor, node)):
            editor.replace(node, branch)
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


def _only_branch(editor: Editor, node: Node) -> Node | None:
    """Returns the operand that a `where` is equal to, if its condition is the same constant throughout."""
    if not editor.is_call(node, aten.where.self) or any(user.op == "output" for user in node.users):
        return None
    condition, if_true, if_false = arguments(node).values()
    flags = editor.constants.get(condition)
    if flags is None or flags.any() != flags.all():
        return None
    branch = if_true if flags.all() else if_false
    result = node.meta["val"]
    operand = branch.meta["val"]
    # Sizes are compared as text, since comparing SymInts would add guards.
    is_same_layout = str((operand.shape, operand.stride())) == str((result.shape, result.stride()))
    return branch if is_same_layout and operand.dtype == result.dtype else None


def _widens_integers(editor: Editor, node: Node) -> bool:
    def is_large_8_bit_tensor(operand: Node) -> bool:
        value = editor.constants[operand]
        return value.dtype in (torch.int8, torch.uint8) and value.numel() >= _WORTH_A_NOTE

    return tensors_of(node)[0].element_size() > 1 and any(
        WIDENED in operand.meta or is_large_8_bit_tensor(operand) for operand in node.all_input_nodes
    )


def _results(node: Node) -> list[Node]:
    return [node] if isinstance(node.meta["val"], torch.Tensor) else list(node.users)


def _is_foldable(editor: Editor, node: Node) -> bool:
    op = aten_op(node)
    if not isinstance(op, OpOverload) or not all(
        operand in editor.constants for operand in node.all_input_nodes
    ):
        return False
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__:
        return False
    tensors = tensors_of(node)
    if not tensors or not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
        return False
    is_output = any(user.op == "output" for result in _results(node) for user in result.users)
    if is_output or not is_removable(node):
        return False
    operand_bytes = _bytes(editor.constants[operand] for operand in node.all_input_nodes)
    return _bytes(tensors) <= _GROWTH_FACTOR * operand_bytes + _GROWTH_BYTES


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor, since a file cannot hold the views from `permute`, `slice` or `expand`."""
    if tensor.is_contiguous(memory_format=torch.channels_last) and tensor.dim() == 4:
        return tensor.detach()
    return tensor.detach().contiguous()
