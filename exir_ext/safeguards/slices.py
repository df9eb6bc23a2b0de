"""Handles slices whose ends are clipped to the axis at some sizes only, as `x[-8:]` is below 8.

ExecuTorch's retracing would specialize such a slice to what it does for the example.
"""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, set_arguments
from ptekit.exir_ext.graph.programs import graphs
from ptekit.exir_ext.torch_internals import Max, Min

# PyTorch writes an open end as the largest int64. Any index from this one up is taken for an open end.
_OPEN_END = 2**62


def has_clipped_slices(program: ExportedProgram) -> bool:
    return any(map(_clipped_slices, graphs(program)))


def clip_slices_explicitly(program: ExportedProgram) -> None:
    """Makes each clipped slice compute its ends at run time, so that they lie within its axis."""
    if nodes := _clipped_slices(program.graph):
        editor = Editor(program)
        for node in nodes:
            _clip(editor, node)
        editor.commit()


def _clipped_slices(graph: Graph) -> list[Node]:
    return list(filter(_is_clipped, graph.find_nodes(op="call_function", target=aten.slice.Tensor)))


def _is_clipped(node: Node) -> bool:
    length = node.meta["val"].shape[arguments(node)["dim"]]
    return (
        isinstance(length, torch.SymInt) and length.node.expr.has(Max, Min) and length.node.hint is not None
    )


def _clip(editor: Editor, node: Node) -> None:
    args = arguments(node)
    length: Any = args["self"].meta["val"].shape[args["dim"]]
    if not isinstance(length, int):
        length = editor.call(node, aten.sym_size.int, args["self"], args["dim"] % node.meta["val"].dim())

    def clipped(index: Any) -> Any:
        if index is None or (isinstance(index, int) and (index == 0 or index >= _OPEN_END)):
            return index
        example_index = index if isinstance(index, int) else index.meta["val"].node.hint
        if example_index < 0:
            return editor.call(node, torch.sym_max, editor.call(node, operator.add, length, index), 0)
        return editor.call(node, torch.sym_min, index, length)

    start = clipped(args["start"])
    end = clipped(args["end"])
    if isinstance(start, Node) and isinstance(end, Node):
        end = editor.call(node, torch.sym_max, start, end)
    set_arguments(node, start=start, end=end)
