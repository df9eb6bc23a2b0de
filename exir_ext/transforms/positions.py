"""A position that a model takes out of a tensor with `.item()` goes back into one."""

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
# Each with its form for a tensor.
_WITH_NUMBERS = {
    getattr(getattr(aten, name), overload): getattr(aten, name).Tensor
    for name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge")
    for overload in ("Scalar", "Tensor")
}


@Transform
def index_by_tensors(editor: Editor) -> None:
    """`x[at : at + n]` and `x[at]`, read or written, take a tensor of indices where `at` came from a tensor.

    So do `arange(at, at + n)`, sums and comparisons. The number then need not visit the host, which would
    cut a partition in two. Its checks go with it.
    """
    if editor.program.dialect == "EDGE" or not (items := list(editor.calls(*_ITEMS))):
        return
    for node in editor.calls(aten.slice.Tensor, aten.narrow.default, aten.slice_scatter.default):
        _rewrite(editor, node, "start")
    for node in editor.calls(aten.select.int, aten.select_scatter.default):
        _rewrite(editor, node, "index")
    for node in editor.calls(*_WITH_NUMBERS):
        x, number = node.args[:2]
        if row := position_tensor(editor, node, number):
            op, first = _WITH_NUMBERS[aten_op(node)], editor.call(node, aten.select.int, row, 0, 0)
            editor.replace(node, editor.call(node, op, x, first, *node.args[2:], **node.kwargs))
    for node in editor.calls(aten.arange.start, aten.arange.start_step):
        if node.meta["val"].dtype == torch.int64 and (
            places := _places(editor, node, "start", node.meta["val"].shape[0])
        ):
            editor.replace(node, places)
    for item in items:
        if not is_erased(item) and (checks := _only_checks_of(item)):
            for check in checks:
                editor.erase(check)


def position_tensor(editor: Editor, reader: Node, number: Any) -> Node | None:
    """A row whose first element is this number, if that is an element of a tensor plus something fixed."""
    if not isinstance(number, Node):
        return None
    if aten_op(number) is operator.add:
        base, offset = sorted(number.args, key=lambda arg: isinstance(arg, int))
        row = position_tensor(editor, reader, base) if isinstance(offset, int) else None
        return row and editor.call(reader, aten.add.Tensor, row, offset)
    if aten_op(number) not in _ITEMS or (x := first_input(number)).meta["val"].dtype != torch.int64:
        return None
    if aten_op(x) is aten.select.int and arguments(x)["index"] == 0 and not x.meta["val"].dim():
        return first_input(x)
    return x if x.meta["val"].dim() == 1 else editor.call(reader, aten.view.default, x, [1])


def _places(editor: Editor, node: Node, start_name: str, size: int | torch.SymInt) -> Node | None:
    """The indices from a call's start on."""
    args = arguments(node)
    start, count = args[start_name], None if has_free_unbacked_symbols(size) else _size_before(node, size)
    if not isinstance(start, Node) or args.get("step", 1) != 1 or count is None:
        return None
    if not (statically_known_true(start.meta["val"] >= 0) and (row := position_tensor(editor, node, start))):
        return None
    first = editor.call(node, aten.slice.Tensor, row, 0, 0, 1)
    return editor.call(node, aten.add.Tensor, editor.call(node, aten.arange.default, count), first)


def _rewrite(editor: Editor, node: Node, start_name: str) -> None:
    args, is_one = arguments(node), start_name == "index"
    x, axis, values = args["self"], args["dim"] % args["self"].meta["val"].dim(), args.get("src")
    if not (
        places := _places(editor, node, start_name, 1 if is_one else (values or node).meta["val"].shape[axis])
    ):
        return
    if values:
        values = editor.call(node, aten.unsqueeze.default, values, axis) if is_one else values
        editor.replace(node, editor.call(node, aten.index_copy.default, x, axis, places, values))
    else:
        picked = editor.call(node, aten.index_select.default, x, axis, places)
        editor.replace(node, editor.call(node, aten.squeeze.dim, picked, axis) if is_one else picked)


def _size_before(node: Node, size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    for earlier in takewhile(lambda each: each is not node, node.graph.nodes):
        if isinstance(value := earlier.meta.get("val"), torch.SymInt) and value.node.expr == size.node.expr:
            return earlier
    return None


def _only_checks_of(item: Node) -> list[Node]:
    """The calls that check a number, if nothing else depends on it."""
    found = [item]
    for node in found:
        found += [user for user in node.users if user not in found]
    if any(node.op == "output" or tensors_of(node) for node in found):
        return []
    return [node for node in found if not node.users]
