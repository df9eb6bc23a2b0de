"""Rewrites the grouped matmuls of a mixture of experts as dense ones."""

from functools import partial

from torch.fx import Node

from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.provenance import add_note
from ptekit.exir_ext.transforms.transform import Transform

_GROUPED_MATMULS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


@Transform
def compute_experts_densely(editor: Editor) -> None:
    """Replaces a grouped matmul by one linear layer of all the experts, from which each row picks its own."""
    if editor.program.dialect == "EDGE":
        return
    for node in list(editor.graph.nodes):
        if str(aten_op(node)) not in _GROUPED_MATMULS or PINNED in node.meta:
            continue
        x, weights, group_ends, *others = arguments(node).values()
        if group_ends is None or any(others):
            continue
        if x.meta["val"].dim() == 2 and weights.meta["val"].dim() == 3:
            _compute_densely(editor, node, x, weights, group_ends)


def _compute_densely(editor: Editor, node: Node, x: Node, weights: Node, group_ends: Node) -> None:
    call = partial(editor.call, node)
    experts, inputs, outputs = weights.meta["val"].shape
    rows = x.meta["val"].shape[0]
    if not isinstance(rows, int):
        rows = call(aten.sym_size.int, x, 0)
    constant = editor.viewed_constant(weights)
    if constant is not None:
        stacked = editor.add_constant(constant.mT.reshape(experts * outputs, inputs), node.name)
    else:
        transposed = call(aten.transpose.int, weights, 1, 2)
        stacked = call(aten.reshape.default, transposed, [experts * outputs, inputs])
    dense = call(aten.linear.default, x, stacked)
    add_note(
        dense, f"all {experts} experts are computed for each row, which is {experts} times the arithmetic"
    )

    # A row's expert is the number of groups that end at or before that row.
    row_numbers = call(aten.view.default, call(aten.arange.default, rows), [-1, 1])
    is_past_group = call(aten.ge.Tensor, row_numbers, group_ends)
    expert = call(aten.clamp_max.default, call(aten.sum.dim_IntList, is_past_group, [1]), experts - 1)
    chosen = call(aten.add.Tensor, expert, call(aten.arange.default, rows), alpha=experts)
    by_row_and_expert = call(aten.view.default, dense, [-1, outputs])
    editor.replace(node, call(aten.index_select.default, by_row_and_expert, 0, chosen))
