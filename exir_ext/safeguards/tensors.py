"""Refuses the tensors that a `.pte` cannot hold, or that ExecuTorch's runtime would reject or misread."""

import re
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.data_sizes import axis_with, data_symbols
from ptekit.exir_ext.graph.operators import aten, first_input
from ptekit.exir_ext.graph.provenance import describe, source_frame, source_line
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.torch_internals import environment_of, is_contiguous

_LARGEST_SIZE = 2**31 - 1
# This is the runtime's kTensorDimensionLimit.
_HIGHEST_RANK = 16


def check_tensors(outer: ExportedProgram) -> None:
    """Checks the ranks and sizes in the outer program, once its delegates are in place."""
    for graph in programs.graphs(outer):
        require_bounded_sizes(graph)
        for node in graph.nodes:
            check_rank(node)
            for size in (upper_bound(size) for tensor in programs.tensors_of(node) for size in tensor.shape):
                if size and size > _LARGEST_SIZE:
                    raise PtekitError(
                        f"{describe(node)} has a size of {size}, and a .pte holds sizes in 32 bits"
                    )


def require_bounded_sizes(graph: Graph) -> None:
    """Refuses a data-dependent size that has no upper bound, since ExecuTorch plans memory ahead."""
    sizes = (size for node in graph.nodes for tensor in programs.tensors_of(node) for size in tensor.shape)
    size: Any = next((size for size in sizes if upper_bound(size) is None), None)
    if size is None:
        return
    ranges = environment_of(size).var_to_range
    symbols = sorted(size.node.expr.free_symbols, key=str)
    symbol = next((symbol for symbol in symbols if not ranges[symbol].upper.is_Integer), symbols[0])
    nodes = [node for node in graph.nodes if symbol in data_symbols(node) and source_line(node)]
    subject = describe(nodes[0]) if nodes else "a call"
    raise PtekitError(
        f"{subject} gives a size that depends on data, and has no upper bound.\n"
        "ExecuTorch plans memory ahead, so state the largest size there, as in "
        f"torch._check({_name_of(symbol, nodes)} <= 1000)"
    )


def _name_of(symbol: sympy.Symbol, nodes: list[Node]) -> str:
    """Returns what the model would call a symbol, after the source line of the first of these nodes."""
    on_line = [node for node in nodes if source_line(node) == source_line(nodes[0]) and _is_value(node)]
    frame = source_frame(on_line[0]) if on_line else None
    assignment = re.match(r"([\w.]+) = ", frame["code"] or "") if frame else None
    if not assignment:
        return "size"
    axis = axis_with(on_line[-1], symbol)
    if axis is not None:
        return f"{assignment[1]}.shape[{axis}]"
    return "size" if any(map(programs.tensors_of, on_line)) else assignment[1]


def _is_value(node: Node) -> bool:
    """Says whether a node is the model's own tensor or number, and not part of an assertion on its size."""
    return bool(programs.tensors_of(node)) or programs.depends_on_data(node)


def check_rank(node: Node) -> None:
    rank = max((tensor.dim() for tensor in programs.tensors_of(node)), default=0)
    if rank > _HIGHEST_RANK:
        raise PtekitError(
            f"{describe(node)} has {rank} axes, and ExecuTorch's runtime takes up to {_HIGHEST_RANK}"
        )


def check_strided_reads(program: ExportedProgram, *, may_fold: bool = False) -> None:
    """Refuses `as_strided` of a view, which would read other elements since ExecuTorch copies every view.

    With `may_fold`, it allows the calls that a transform may yet remove: those on constants, and unused ones.
    """
    nodes = program.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    if nodes and may_fold:
        varying = programs.varying_nodes(program)
        nodes = [node for node in nodes if node.users and node in varying]
    for node in nodes:
        source = first_input(node).meta["val"]
        if not is_contiguous(source) or source.storage_offset() != 0:
            raise PtekitError(
                f"{describe(node)} reads the storage of a view: call .contiguous() or .clone() first"
            )
