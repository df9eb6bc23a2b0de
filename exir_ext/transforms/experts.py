from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.provenance import remark
from ptekit.exir_ext.transforms.transform import Transform

_GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


@Transform
def compute_experts_densely(editor: Editor) -> None:
    """A product by groups of rows becomes one linear layer of all the experts, of which a row keeps one."""
    for node in list(editor.graph.nodes) if editor.program.dialect != "EDGE" else ():
        if str(aten_op(node)) not in _GROUPED_PRODUCTS or PINNED in node.meta:
            continue
        x, weights, ends, *others = arguments(node).values()
        if ends is None or any(others) or (x.meta["val"].dim(), weights.meta["val"].dim()) != (2, 3):
            continue

        def call(op: Any, *args: Any, origin: Node = node, **kwargs: Any) -> Node:
            return editor.call(origin, op, *args, **kwargs)

        (count, width, outputs), rows = weights.meta["val"].shape, x.meta["val"].shape[0]
        rows = rows if isinstance(rows, int) else call(aten.sym_size.int, x, 0)
        if (stored := editor.viewed_constant(weights)) is not None:
            joined = editor.add_constant(stored.mT.reshape(count * outputs, width), node.name)
        else:
            joined = call(
                aten.reshape.default, call(aten.transpose.int, weights, 1, 2), [count * outputs, width]
            )
        every = call(aten.linear.default, x, joined)
        remark(every, f"all {count} experts are computed for each row, which is {count} times the arithmetic")
        places = call(aten.view.default, call(aten.arange.default, rows), [-1, 1])
        is_past = call(aten.ge.Tensor, places, ends)
        own = call(aten.clamp_max.default, call(aten.sum.dim_IntList, is_past, [1]), count - 1)
        chosen = call(aten.add.Tensor, own, call(aten.arange.default, rows), alpha=count)
        editor.replace(
            node, call(aten.index_select.default, call(aten.view.default, every, [-1, outputs]), 0, chosen)
        )
