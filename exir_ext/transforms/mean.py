"""Decomposes a mean into a sum and a division."""

import math
import operator

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def mean_to_sum_div(editor: Editor) -> None:
    """Replaces `mean(x, dims)` by `sum(x, dims) / count`.

    16-bit floats are summed in float32, as `mean` does: their sum can overflow where their mean does not.
    """
    for node in editor.calls(aten.mean.default, aten.mean.dim):
        args = arguments(node)
        x = args["self"]
        dtype = node.meta["val"].dtype
        axes = list(args.get("dim") or range(x.meta["val"].dim()))
        sum_dtype = torch.promote_types(dtype, torch.float32)
        total = editor.call(node, aten.sum.dim_IntList, x, axes, args.get("keepdim", False), dtype=sum_dtype)
        result = editor.call(node, aten.div.Scalar, total, _count(editor, node, x, axes))
        if sum_dtype != dtype:
            result = editor.call(node, aten._to_copy.default, result, dtype=dtype)
        editor.replace(node, result)


def _count(editor: Editor, origin: Node, x: Node, axes: list[int]) -> Node | int:
    """Returns how many elements each mean covers: a number, or a node if a reduced size is dynamic."""
    shape = x.meta["val"].shape or (1,)
    count: Node | int = math.prod(shape[axis] for axis in axes if isinstance(shape[axis], int))
    for axis in axes:
        if not isinstance(shape[axis], int):
            size = editor.call(origin, aten.sym_size.int, x, axis % len(shape))
            count = editor.call(origin, operator.mul, size, count)
    return count
