"""Replaces a maximum or a minimum of sizes that is the same for all inputs, such as `max(0, 1 - tokens)`."""

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.torch_internals import ValueRanges, bound_sympy, computing_shapes
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def fold_constant_sizes(editor: Editor) -> None:
    """Makes such a size a number where it only bounds slices, and updates the shapes that follow from it."""
    stale = set[Node]()
    for node in list(editor.graph.nodes):
        if (
            node.target in (torch.sym_max, torch.sym_min)
            and (number := _only_value(editor, node)) is not None
        ):
            stale.update(node.users)
            editor.replace(node, number)
    for node in editor.graph.nodes:
        if node in stale and _reshape(editor, node):
            stale.update(node.users)


def _only_value(editor: Editor, node: Node) -> int | None:
    size = node.meta.get("val")
    only_bounds_slices = all(aten_op(user) is aten.slice.Tensor for user in node.users)
    if not (isinstance(size, torch.SymInt) and node.users and only_bounds_slices):
        return None
    ranges = editor.program.range_constraints
    symbols = size.node.expr.free_symbols
    if not symbols <= ranges.keys():
        return None
    # Tracing may record a range that starts at 1 as starting at 2.
    widened = {each: ValueRanges(min(ranges[each].lower, 1), ranges[each].upper) for each in symbols}
    limits = bound_sympy(size.node.expr, widened)
    return int(limits.lower) if limits.is_singleton() else None


def _reshape(editor: Editor, node: Node) -> bool:
    """Computes a call's fake result again, and says whether that has changed.

    A call with a body, or with a size that depends on data, keeps its formulas, which are still true.
    """
    has_values = all(each.meta.get("val") is not None for each in (node, *node.all_input_nodes))
    if not (callable(node.target) and has_values) or "unbacked_bindings" in node.meta:
        return False
    before = repr(node.meta["val"])
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    with computing_shapes(editor.fake_mode):
        node.meta["val"] = node.target(*args, **kwargs)
    return repr(node.meta["val"]) != before
