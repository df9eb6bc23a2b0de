"""Replaces single nodes by the simpler operators that define them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.executorch_internals import core_decompositions, unwrap_edge_operator
from ptekit.exir_ext.graph.assumptions import AssumedSize, agree_at, assumptions_tested, retrace_for_all_sizes
from ptekit.exir_ext.graph.data_sizes import data_ranges_kept
from ptekit.exir_ext.graph.domain import Point
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op, display_name, result_index, used_results
from ptekit.exir_ext.graph.programs import depends_on_data, graphs
from ptekit.exir_ext.graph.provenance import inherit, mark
from ptekit.exir_ext.suppression import nms
from ptekit.exir_ext.torch_internals import (
    computing_shapes,
    fake_mode_of,
    functionalized,
    is_composite,
    is_erased,
    portable_decompositions,
)

# The key of a mark that says why a call was not decomposed, although it has a decomposition.
WHY_NOT_DECOMPOSED = "ptekit_why_not_decomposed"
# Other operators are defined by these, which would take a further retrace to decompose.
_INNER_SOURCES = (aten.item.default, aten.nonzero_numpy.default)


def is_decomposable(op: Any) -> bool:
    """Says whether an operator must be decomposed before the CPU can run it."""
    if not isinstance(op, OpOverload):
        return False
    return (
        op in DEFINITIONS
        or op in core_decompositions()
        or (is_composite(op) and torch.Tag.core not in op.tags)
    )


def decompose_if_opaque(program: ExportedProgram) -> None:
    """Decomposes a program with control flow whole, since a trace of one node would not reach into that."""
    if len(list(graphs(program))) > 1:
        retrace_for_all_sizes(program, core_decompositions())


def decompose_remaining(program: ExportedProgram) -> None:
    """Decomposes the calls that a backend accepted whole but that stayed on the CPU, as at a boundary."""
    editor = None
    for node in list(program.graph.nodes):
        if is_erased(node):
            continue
        if traced := decomposition_of(node, fully=True):
            editor = editor or Editor(program)
            inline(editor, node, traced)
    if editor:
        editor.commit()


def decompose_data_dependent(program: ExportedProgram) -> None:
    """Decomposes the calls that give a data-dependent size or number.

    That takes a retrace of the program, since a trace of one such call would give its size a new symbol.
    """
    tried: set[Any] = set()
    while True:
        sources = {node.target for node in program.graph.nodes if depends_on_data(node)} - tried
        table = {op: core_decompositions()[op] for op in sources if op in core_decompositions()}
        table |= {
            node.target: nms for node in program.graph.nodes if _is_nms(node) and node.target in sources
        }
        if not table:
            return
        tried |= sources
        for node in program.graph.find_nodes(op="call_function", target=aten._assert_async.default):
            # A retrace drops this overload as dead code, and keeps the one with a message.
            node.target = aten._assert_async.msg
            node.args = (*node.args, "")
        for node in filter(_is_nms, list(program.graph.nodes)):
            _forget_least_count(program, node)
        retrace_for_all_sizes(program, table | {op: core_decompositions()[op] for op in _INNER_SOURCES})


def _is_nms(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.name() == "torchvision::nms"


def _forget_least_count(program: ExportedProgram, call: Node) -> None:
    """Drops the assertion that torchvision adds of a call to `nms`: that it keeps at least two boxes."""
    editor = Editor(program)
    for size in [user for user in call.users if user.target is aten.sym_size.int]:
        for condition in [user for user in size.users if user.target is operator.ge and user.args[1] == 2]:
            for assertion in [user for user in condition.users if user.target is aten._assert_scalar.default]:
                editor.erase(assertion)
    # The retrace then gives the count a new symbol, with a new range.
    del call.meta["unbacked_bindings"]
    editor.commit()


def decomposition_of(node: Node, *, fully: bool = False) -> GraphModule | None:
    """Returns a node's decomposition as a graph, or None if it has none.

    The node is decomposed by one level or, with `fully`, down to core ATen operators.
    """
    op = aten_op(node)
    if not is_decomposable(op) or op is not unwrap_edge_operator(node.target) or depends_on_data(node):
        return None
    results = node.meta.get("val")
    if isinstance(results, list | tuple) and any(isinstance(result, list | tuple) for result in results):
        return None
    table = core_decompositions()
    if not fully:
        table = {op: table[op]} if op in table else {}
    try:
        traced = trace(node, DEFINITIONS.get(op, op), decompositions=table, functional=True)
    except AssumedSize as error:
        mark(node, WHY_NOT_DECOMPOSED, str(error))
        return None
    except GuardOnDataDependentSymNode as error:
        mark(node, WHY_NOT_DECOMPOSED, f"PyTorch must know whether {error.cond}, which depends on data")
        return None
    except AssertionError as error:
        # The decomposition has a side effect, such as an error check of `torch.linalg`, which a purely
        # functional graph cannot hold.
        if "token for effect" not in str(error):
            raise
        return None
    # A decomposition may decline some arguments, and leave the call as it was.
    return None if any(call.target is op for call in traced.graph.nodes) else traced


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
        value_of = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), value_of.__getitem__)
        return function(*args, **kwargs)

    def fresh_fake(value: Any) -> Any:
        # Nodes can share one fake tensor, which a trace would treat as a single input.
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)

    values = [operand.meta["val"] for operand in inputs]
    fake_mode = fake_mode_of([*values, node.meta.get("val")])
    tracer = make_fx(functionalized(call) if functional else call, decomposition_table=decompositions)

    def used(results: Any) -> Any:
        # A decomposition may return anything for the results that are not used, as that of attention does.
        has_several_results = isinstance(node.meta.get("val"), list | tuple)
        return [results[number] for number in sorted(used_results(node))] if has_several_results else results

    def is_right_at(point: Point) -> bool:
        return agree_at(point, values, lambda *args: used(call(*args)), lambda *args: used(traced(*args)))

    with (
        assumptions_tested(values, f"decomposition of {display_name(aten_op(node))}", is_right_at),
        data_ranges_kept(fake_mode.shape_env),
        computing_shapes(fake_mode),
        portable_decompositions(),
    ):
        traced = tracer(*map(fresh_fake, values))
    return traced


def inline(editor: Editor, node: Node, traced: GraphModule) -> list[Node]:
    """Replaces `node` by the graph that `trace` returned for it. Returns the new calls, in order."""
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies: dict[Node, Node] = dict(zip(placeholders, node.all_input_nodes, strict=True))
    traced.graph.eliminate_dead_code()
    added = []
    for traced_node in traced.graph.nodes:
        if traced_node.op == "get_attr":
            copies[traced_node] = _attribute(editor, node, getattr(traced, traced_node.target))
        elif traced_node.op == "call_function":
            with editor.graph.inserting_before(node):
                copies[traced_node] = editor.graph.node_copy(traced_node, copies.__getitem__)
            # Views stay ATen views: the edge dialect's views copy, which would break an in-place call on one.
            if not getattr(traced_node.target, "is_view", False):
                copies[traced_node].target = editor.in_dialect(traced_node.target)
            copies[traced_node].meta = {"val": traced_node.meta.get("val")}
            inherit(copies[traced_node], node)
            added.append(copies[traced_node])

    results: Any = map_arg(traced.graph.output_node().args[0], copies.__getitem__)
    replacements = {node: results}
    if isinstance(results, list | tuple):
        replacements = {user: results[result_index(user)] for user in node.users}
    # All users are redirected before anything is erased. Otherwise a result that has no user yet would be
    # erased too.
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for old in (*replacements, node):
        if not is_erased(old):
            editor.erase(old)
    return [new for new in added if not is_erased(new)]


def _attribute(editor: Editor, node: Node, value: torch.Tensor | GraphModule) -> Node:
    """Adds to the program a constant of a node's decomposition, or a body of its control flow."""
    if not isinstance(value, GraphModule):
        return editor.add_constant(value, node.name)
    module = editor.program.graph_module
    name = f"{node.name}_body_{len(list(module.children()))}"
    module.add_module(name, value)
    for inner in (
        inner for body in value.modules() if isinstance(body, GraphModule) for inner in body.graph.nodes
    ):
        inherit(inner, node)
    with editor.graph.inserting_before(node):
        return editor.graph.get_attr(name)
