import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.transforms.transform import Transform

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
# Besides those that PyTorch tags as pointwise.
_PLACE_BY_PLACE = (
    *CASTS,
    *(aten.unsqueeze.default, aten.alias.default, aten.min.other, aten.max.other, aten.where.self),
    *(aten.full_like.default, aten.zeros_like.default, aten.ones_like.default),
)
_LARGEST_TABLE = 2**22


@Transform
def tabulate_buckets(editor: Editor) -> None:
    """Whole numbers that are rounded from `arange(n)` alone are computed for the largest n, and cut to size.

    T5 and MPNet sort distances by a logarithm, where a GPU's last digit would move some to the next bucket.
    """
    counted, rounded = dict[Node, None](), set[Node]()
    for node in editor.graph.nodes if editor.program.dialect != "EDGE" else ():
        if _counts_to_a_size(editor, node) or _follows_from(editor, node, counted):
            counted[node] = None
            if _rounds(node) or not rounded.isdisjoint(node.all_input_nodes):
                rounded.add(node)
    ranges = (node for node in reversed(counted) if aten_op(node) in _RANGES)
    lengths = {str(node.meta["val"].shape[0]): arguments(node)["end"] for node in ranges}
    last = [node for node in counted if node in rounded and not counted.keys() >= node.users.keys()]
    values: dict[Node, Any] = dict(editor.constants)
    tables = {node: _at_bounds(node, values) for node in last if _is_small(node)}
    for node, table in tables.items():
        cut = editor.add_constant(table.contiguous(), node.name)
        for axis, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, int):
                cut = editor.call(node, aten.slice.Tensor, cut, axis, 0, lengths[str(size)])
        node.replace_all_uses_with(cut)


def _counts_to_a_size(editor: Editor, node: Node) -> bool:
    if not editor.is_call(node, *_RANGES):
        return False
    args = arguments(node)
    return (args.get("start", 0), args.get("step", 1)) == (0, 1) and isinstance(args["end"], Node)


def _follows_from(editor: Editor, node: Node, counted: dict[Node, None]) -> bool:
    """Whether its result for a smaller size is a corner of that for a larger one."""
    reads = [read for read in node.all_input_nodes if read not in editor.constants]
    if not (reads and all(read in counted for read in reads) and editor.is_call(node, op := aten_op(node))):
        return False
    return op in _PLACE_BY_PLACE or torch.Tag.pointwise in getattr(op, "tags", ())


def _rounds(node: Node) -> bool:
    is_cast = aten_op(node) in CASTS and first_input(node).meta["val"].is_floating_point()
    return is_cast and node.meta["val"].dtype in (torch.int32, torch.int64)


def _is_small(node: Node) -> bool:
    return math.prod(upper_bound(size) or math.inf for size in node.meta["val"].shape) <= _LARGEST_TABLE


def _at_bounds(node: Node, values: dict[Node, Any]) -> Any:
    if isinstance(size := node.meta["val"], torch.SymInt):
        return upper_bound(size)
    if node not in values:
        args, kwargs = map_arg((node.args, node.kwargs), lambda read: _at_bounds(read, values))
        values[node] = aten_op(node)(*args, **kwargs)
    return values[node]
