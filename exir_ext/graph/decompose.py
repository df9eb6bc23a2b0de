"""Replaces single nodes by the simpler operators that define them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.executorch_internals import core_decompositions, unwrap_edge_operator
from ptekit.exir_ext.graph.assumptions import AssumedSize, agree_at, assumptions_tried, retrace_for_all_sizes
from ptekit.exir_ext.graph.domain import Point
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten_op, display_name, result_index, used_results
from ptekit.exir_ext.graph.programs import depends_on_data, graphs
from ptekit.exir_ext.graph.provenance import inherit, mark
from ptekit.exir_ext.torch_internals import (
    computing_shapes,
    fake_mode_of,
    functionalized,
    is_composite,
    is_erased,
    portable_decompositions,
)

# A mark: why a call that has a decomposition was not given it.
WHY_WHOLE = "ptekit_why_whole"
_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_decomposable(op: Any) -> bool:
    """Whether an operator must be broken up before the CPU can run it."""
    if not isinstance(op, OpOverload):
        return False
    return (
        op in DEFINITIONS
        or op in core_decompositions()
        or (is_composite(op) and torch.Tag.core not in op.tags)
    )


def decompose_if_opaque(program: ExportedProgram) -> None:
    """Decomposes at once the nodes that cannot be traced one by one.

    A node's own trace would not reach into control flow, and would give data-dependent sizes new symbols.
    """
    if len(list(graphs(program))) > 1:
        retrace_for_all_sizes(program, core_decompositions())
    else:
        decompose_data_dependent(program)


def decompose_remaining(program: ExportedProgram) -> None:
    """For the calls that a backend took whole, and then could not keep, such as at a boundary."""
    editor = None
    for node in list(program.graph.nodes):
        if not is_erased(node) and not depends_on_data(node) and (traced := definition(node, fully=True)):
            inline(editor := editor or Editor(program), node, traced)
    if editor:
        editor.commit()


def decompose_data_dependent(program: ExportedProgram) -> None:
    if makers := {node.target for node in program.graph.nodes if node.meta.get("unbacked_bindings")}:
        table = core_decompositions().items()
        steps = {op: step if op in makers else _if_data_dependent(step) for op, step in table}
        retrace_for_all_sizes(program, steps)


def _if_data_dependent(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        values = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _SYMBOLIC))
        return (
            decomposition(*args, **kwargs) if any(map(has_free_unbacked_symbols, values)) else NotImplemented
        )

    return decompose


def definition(node: Node, *, fully: bool = False) -> GraphModule | None:
    """A node in terms of other operators: one step down, or all the way. None if it has no such form."""
    op = aten_op(node)
    if not is_decomposable(op) or op is not unwrap_edge_operator(node.target):
        return None
    results = node.meta.get("val")
    if isinstance(results, list | tuple) and any(isinstance(result, list | tuple) for result in results):
        return None
    table = core_decompositions()
    steps = table if fully else {op: table[op]} if op in table else {}
    try:
        traced = trace(node, DEFINITIONS.get(op, op), decompositions=steps, functional=True)
    except AssumedSize as error:
        mark(node, WHY_WHOLE, str(error))
        return None
    except AssertionError as error:
        # A piece has an effect, as the error checks of `torch.linalg` do, which no graph of values can hold.
        if "token for effect" not in str(error):
            raise
        return None
    # A decomposition may decline some arguments, and leave the call as it was.
    return None if any(piece.target is op for piece in traced.graph.nodes) else traced


def trace(
    node: Node,
    function: Callable[..., Any],
    *,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    functional: bool = False,
) -> GraphModule:
    """Returns the graph of `function` on the arguments of `node`, with a placeholder per input node.

    Raises AssumedSize if that graph would not hold for all the sizes that the program takes.
    """
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return function(*args, **kwargs)

    def stand_in(value: Any) -> Any:
        # Nodes can share one fake tensor, which a trace would take for one input.
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)

    values = [read.meta["val"] for read in inputs]
    fake_mode = fake_mode_of([*values, node.meta.get("val")])
    tracer = make_fx(functionalized(call) if functional else call, decomposition_table=decompositions)

    def used(results: Any) -> Any:
        # A decomposition may give anything for the others, as that of attention does.
        is_several = isinstance(node.meta.get("val"), list | tuple)
        return [results[number] for number in sorted(used_results(node))] if is_several else results

    def is_right_at(point: Point) -> bool:
        return agree_at(point, values, lambda *args: used(call(*args)), lambda *args: used(traced(*args)))

    with (
        assumptions_tried(values, f"decomposition of {display_name(aten_op(node))}", is_right_at),
        computing_shapes(fake_mode),
        portable_decompositions(),
    ):
        traced = tracer(*map(stand_in, values))
    return traced


def inline(editor: Editor, node: Node, traced: GraphModule) -> list[Node]:
    """Puts the graph from `trace` in the place of `node`. Returns the new calls, in order."""
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies: dict[Node, Node] = dict(zip(placeholders, node.all_input_nodes, strict=True))
    traced.graph.eliminate_dead_code()
    added = []
    for piece in traced.graph.nodes:
        if piece.op == "get_attr":
            copies[piece] = editor.add_constant(getattr(traced, piece.target), node.name)
        elif piece.op == "call_function":
            with editor.graph.inserting_before(node):
                copies[piece] = editor.graph.node_copy(piece, copies.__getitem__)
            # Around an in-place call a view must stay one, and the edge dialect's views copy.
            if not getattr(piece.target, "is_view", False):
                copies[piece].target = editor.in_dialect(piece.target)
            copies[piece].meta = {"val": piece.meta.get("val")}
            inherit(copies[piece], node)
            added.append(copies[piece])

    results: Any = map_arg(traced.graph.output_node().args[0], copies.__getitem__)
    replacements = {node: results}
    if isinstance(results, list | tuple):
        replacements = {user: results[result_index(user)] for user in node.users}
    # Every reader moves before anything is erased, or a result that is not read yet would go too.
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for old in (*replacements, node):
        if not is_erased(old):
            editor.erase(old)
    return [piece for piece in added if not is_erased(piece)]
