"""Keeps a position in its tensor where the model takes it out with `.item()` to index with it."""

import operator
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform

_ITEMS = (aten._local_scalar_dense.default, aten.item.default)
# The operators that may take a position as a number, each with its overload for a tensor.
_TENSOR_OVERLOADS = {
    getattr(getattr(aten, name), overload): getattr(aten, name).Tensor
    for name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge")
    for overload in ("Scalar", "Tensor")
}


@Transform
def index_by_tensors(editor: Editor) -> None:
    """Indexes by a tensor in reads and writes of `x[at : at + n]` and `x[at]`, if `at` came from a tensor.

    It does the same for `arange(at, at + n)`, sums and comparisons. The number then need not be copied to the
    host, which would cut a partition in two. Its assertions are removed with it.
    """
    if editor.program.dialect == "EDGE":
        return
    items = list(editor.calls(*_ITEMS))
    if not items:
        return
    for node in editor.calls(aten.slice.Tensor, aten.narrow.default, aten.slice_scatter.default):
        _rewrite_indexing(editor, node, is_select=False)
    for node in editor.calls(aten.select.int, aten.select_scatter.default):
        _rewrite_indexing(editor, node, is_select=True)
    for node in editor.calls(*_TENSOR_OVERLOADS):
        x, number, *others = node.args
        if row := position_tensor(editor, node, number):
            first = editor.call(node, aten.select.int, row, 0, 0)
            op = _TENSOR_OVERLOADS[aten_op(node)]
            editor.replace(node, editor.call(node, op, x, first, *others, **node.kwargs))
    for node in editor.calls(aten.arange.start, aten.arange.start_step):
        if node.meta["val"].dtype != torch.int64:
            continue
        if indices := _indices(editor, node, "start", node.meta["val"].shape[0]):
            editor.replace(node, indices)
    for item in items:
        if not is_erased(item):
            for assertion in _assertions_if_unused(item):
                editor.erase(assertion)


def position_tensor(editor: Editor, user: Node, number: Any) -> Node | None:
    """Returns a 1-D tensor that starts with `number`, if that is a tensor's element plus a constant."""
    if not isinstance(number, Node):
        return None
    if aten_op(number) is operator.add:
        base, offset = reversed(number.args) if isinstance(number.args[0], int) else number.args
        row = position_tensor(editor, user, base) if isinstance(offset, int) else None
        return editor.call(user, aten.add.Tensor, row, offset) if row else None
    if aten_op(number) not in _ITEMS:
        return None
    x = first_input(number)
    if x.meta["val"].dtype != torch.int64:
        return None
    if aten_op(x) is aten.select.int and arguments(x)["index"] == 0 and x.meta["val"].dim() == 0:
        return first_input(x)
    return x if x.meta["val"].dim() == 1 else editor.call(user, aten.view.default, x, [1])


def _indices(editor: Editor, node: Node, start_name: str, size: int | torch.SymInt) -> Node | None:
    """Returns a tensor of `size` consecutive indices from the call's argument `start_name`, if it can."""
    args = arguments(node)
    start = args[start_name]
    if not isinstance(start, Node) or args.get("step", 1) != 1 or has_free_unbacked_symbols(size):
        return None
    count = _size_before(node, size)
    if count is None or not statically_known_true(start.meta["val"] >= 0):
        return None
    row = position_tensor(editor, node, start)
    if row is None:
        return None
    first = editor.call(node, aten.slice.Tensor, row, 0, 0, 1)
    return editor.call(node, aten.add.Tensor, editor.call(node, aten.arange.default, count), first)


def _rewrite_indexing(editor: Editor, node: Node, *, is_select: bool) -> None:
    """Replaces a slice or a select by `index_select`, or its scatter by `index_copy`."""
    args = arguments(node)
    x = args["self"]
    axis = args["dim"] % x.meta["val"].dim()
    written = args.get("src")
    if is_select:
        indices = _indices(editor, node, "index", 1)
    else:
        indices = _indices(editor, node, "start", (written or node).meta["val"].shape[axis])
    if indices is None:
        return
    if written:
        if is_select:
            written = editor.call(node, aten.unsqueeze.default, written, axis)
        result = editor.call(node, aten.index_copy.default, x, axis, indices, written)
    else:
        result = editor.call(node, aten.index_select.default, x, axis, indices)
        if is_select:
            result = editor.call(node, aten.squeeze.dim, result, axis)
    editor.replace(node, result)


def _size_before(node: Node, size: int | torch.SymInt) -> int | Node | None:
    """Returns a static size as it is, and for a dynamic one a node before `node` that computes it."""
    if isinstance(size, int):
        return size
    for earlier in takewhile(lambda other: other is not node, node.graph.nodes):
        value = earlier.meta.get("val")
        if isinstance(value, torch.SymInt) and value.node.expr == size.node.expr:
            return earlier
    return None


def _assertions_if_unused(item: Node) -> list[Node]:
    """Returns the assertions on a number if nothing else depends on it, and otherwise nothing."""
    dependents = [item]
    for node in dependents:
        dependents += [user for user in node.users if user not in dependents]
    if any(node.op == "output" or tensors_of(node) for node in dependents):
        return []
    return [node for node in dependents if not node.users]
