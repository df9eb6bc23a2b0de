"""Precomputes the tables of relative position buckets that depend only on a dynamic length."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.transforms.transform import Transform

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
# The elementwise operators that PyTorch does not tag as pointwise.
_ELEMENTWISE = (
    *CASTS,
    *(aten.unsqueeze.default, aten.alias.default, aten.min.other, aten.max.other, aten.where.self),
    *(aten.full_like.default, aten.zeros_like.default, aten.ones_like.default),
)
_LARGEST_TABLE = 2**22


@Transform
def tabulate_buckets(editor: Editor) -> None:
    """Computes integers that are rounded from `arange(n)` alone for the largest n, and slices them to size.

    T5 and MPNet bucket distances by a logarithm, where a GPU's last digit would move some to the next bucket.
    """
    if editor.program.dialect == "EDGE":
        return
    # The nodes that depend on such ranges alone, in the graph's order, and those of them after a rounding.
    from_ranges: dict[Node, None] = {}
    rounded: set[Node] = set()
    for node in editor.graph.nodes:
        if _is_range_to_a_size(editor, node) or _is_elementwise_on(editor, node, from_ranges):
            from_ranges[node] = None
            if _rounds(node) or not rounded.isdisjoint(node.all_input_nodes):
                rounded.add(node)
    ranges = (node for node in reversed(from_ranges) if aten_op(node) in _RANGES)
    lengths = {str(node.meta["val"].shape[0]): arguments(node)["end"] for node in ranges}
    used_elsewhere = [node for node in from_ranges if not node.users.keys() <= from_ranges.keys()]
    values: dict[Node, Any] = dict(editor.constants)
    tables = {
        node: _evaluate_at_bounds(node, values)
        for node in used_elsewhere
        if node in rounded and _fits_a_table(node)
    }
    for node, table in tables.items():
        sliced = editor.add_constant(table.contiguous(), node.name)
        for axis, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, int):
                sliced = editor.call(node, aten.slice.Tensor, sliced, axis, 0, lengths[str(size)])
        node.replace_all_uses_with(sliced)


def _is_range_to_a_size(editor: Editor, node: Node) -> bool:
    if not editor.is_call(node, *_RANGES):
        return False
    args = arguments(node)
    return (args.get("start", 0), args.get("step", 1)) == (0, 1) and isinstance(args["end"], Node)


def _is_elementwise_on(editor: Editor, node: Node, sources: Container[Node]) -> bool:
    """Says whether a call is elementwise on `sources`, so that a smaller size gives a corner of it."""
    op = aten_op(node)
    operands = [operand for operand in node.all_input_nodes if operand not in editor.constants]
    if not operands or not all(operand in sources for operand in operands) or not editor.is_call(node, op):
        return False
    return op in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ())


def _rounds(node: Node) -> bool:
    is_cast = aten_op(node) in CASTS and first_input(node).meta["val"].is_floating_point()
    return is_cast and node.meta["val"].dtype in (torch.int32, torch.int64)


def _fits_a_table(node: Node) -> bool:
    return math.prod(upper_bound(size) or math.inf for size in node.meta["val"].shape) <= _LARGEST_TABLE


def _evaluate_at_bounds(node: Node, values: dict[Node, Any]) -> Any:
    """Computes a node's value with each size at its upper bound, and caches it in `values`."""
    if isinstance(node.meta["val"], torch.SymInt):
        return upper_bound(node.meta["val"])
    if node not in values:
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _evaluate_at_bounds(operand, values))
        values[node] = aten_op(node)(*args, **kwargs)
    return values[node]
