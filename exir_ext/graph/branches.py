"""Holds the branches of `torch.cond` in the main graph while a program is lowered.

Their calls are then quantized, transformed and partitioned like any others. `ptekit.cond` picks the results
of one branch. `program/branches.py` moves the calls back into branches before the program is emitted.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.data_sizes import is_source
from ptekit.exir_ext.graph.editor import Editor, is_removable
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import mark, marked
from ptekit.exir_ext.graph.sizes import is_bounded, upper_bound
from ptekit.exir_ext.torch_internals import environment_of

# The branches around a node, outermost first. Each is a call of `ptekit.cond`, and its predicate's value.
Region: TypeAlias = tuple[tuple[Node, bool], ...]

# The key of the mark on each call that came from a branch.
_IN_BRANCH = "ptekit_in_a_branch"
_TORCH_COND = torch.ops.higher_order.cond


@torch.library.custom_op("ptekit::cond", mutates_args=())
def _cond(
    predicate: torch.Tensor, if_true: Sequence[torch.Tensor], if_false: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    chosen = if_true if predicate else if_false
    return [result.clone(memory_format=torch.contiguous_format) for result in chosen]


@_cond.register_fake
def _cond_shapes(
    predicate: torch.Tensor, if_true: Sequence[torch.Tensor], if_false: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    def either(one: Any, other: Any) -> Any:
        # `torch.cond` gives a new symbol even to a data-dependent size that both branches have.
        if statically_known_true(one == other) and not has_free_unbacked_symbols(one):
            return one
        return torch.library.get_ctx().new_dynamic_size(
            max=max(upper_bound(one) or 0, upper_bound(other) or 0)
        )

    pairs = zip(if_true, if_false, strict=True)
    return [one.new_empty(list(map(either, one.shape, other.shape))) for one, other in pairs]


cond = torch.ops.ptekit.cond.default


def is_in_branch(node: Node) -> bool:
    """Says whether the model makes a call only if some `torch.cond` takes its branch."""
    return marked(node, _IN_BRANCH) is not None


def put_in_branch(node: Node) -> None:
    mark(node, _IN_BRANCH, "")


def inline_branches(program: ExportedProgram) -> bool:
    """Inlines each `torch.cond` of a functional program that can be, and says whether there was any."""
    module = program.graph_module
    calls = module.graph.find_nodes(op="call_function", target=_TORCH_COND)
    calls = [call for call in calls if _can_inline(module, call)]
    if not calls:
        return False
    editor = Editor(program)
    for call in calls:
        _inline(editor, module, call)
    for name, _ in list(module.named_children()):
        if not any(node.target == name for node in module.graph.find_nodes(op="get_attr")):
            module.delete_submodule(name)
    editor.commit()
    return True


def _bodies(owner: GraphModule, call: Node) -> Iterator[Any]:
    """Yields the true branch of a `torch.cond`, and then the false one."""
    attributes: Any = call.args[1:3]
    return (owner.get_submodule(attribute.target) for attribute in attributes)


def _can_inline(owner: GraphModule, call: Node) -> bool:
    """Says whether the branches only compute tensors. A file's checks cannot depend on a predicate."""
    for body in _bodies(owner, call):
        if not all(torch.is_tensor(result.meta["val"]) for result in programs.outputs(body.graph) if result):
            return False
        for node in body.graph.nodes:
            if node.target is _TORCH_COND:
                is_plain = _can_inline(body, node)
            elif node.op == "get_attr":
                is_plain = all(user.target is _TORCH_COND for user in node.users)
            elif node.op == "call_function" and not _is_metadata_assertion(node):
                is_plain = is_removable(node) and not is_source(node)
            else:
                is_plain = True
            if not is_plain:
                return False
    return isinstance(call.args[0], Node)


def _is_metadata_assertion(node: Node) -> bool:
    return aten_op(node) is aten._assert_tensor_metadata.default


def _inline(editor: Editor, owner: GraphModule, call: Node) -> None:
    """Turns a call of `torch.cond` into one of `ptekit.cond`. `owner` is the module that has its branches."""
    predicate: Any = call.args[0]
    results = [_copy_body(editor, body, call) for body in _bodies(owner, call)]
    if not torch.is_tensor(predicate.meta["val"]):
        predicate = editor.call(call, aten.scalar_tensor.default, predicate, dtype=torch.bool)
    elif predicate.meta["val"].dtype != torch.bool:
        predicate = editor.call(call, aten.ne.Scalar, predicate, 0)
    attributes = [operand for operand in call.all_input_nodes if operand.op == "get_attr"]
    with editor.graph.inserting_before(call):
        choice = editor.graph.call_function(cond, (predicate, *results))
    choice.meta = call.meta | {"val": list(call.meta["val"])}
    _bound_sizes(choice, *results)
    call.replace_all_uses_with(choice)
    for node in (call, *attributes):
        if not node.users:
            editor.graph.erase_node(node)


def _bound_sizes(choice: Node, if_true: list[Node], if_false: list[Node]) -> None:
    """Bounds each size on which the branches differ. PyTorch does so only if neither is a formula."""
    for result, *alternatives in zip(choice.meta["val"], if_true, if_false, strict=True):
        for axis, size in enumerate(result.shape):
            bounds = {upper_bound(alternative.meta["val"].shape[axis]) for alternative in alternatives}
            if not is_bounded(size) and None not in bounds:
                environment_of(size).constrain_symbol_range(
                    size.node.expr, 0, max(filter(None, bounds), default=0)
                )


def _copy_body(editor: Editor, body: GraphModule, call: Node) -> list[Node]:
    """Copies a branch's calls to before its `torch.cond`, and returns its results."""
    operands: Any = call.args[3]
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output") or _is_metadata_assertion(node):
            continue
        with editor.graph.inserting_before(call):
            copies[node] = editor.graph.node_copy(node, copies.__getitem__)
        copies[node].meta.pop("debug_handle", None)
        put_in_branch(copies[node])
    for node in body.graph.find_nodes(op="call_function", target=_TORCH_COND):
        _inline(editor, body, copies[node])
    return [copies[result] for result in programs.outputs(body.graph)]


def regions(graph: Graph) -> dict[Node, Region]:
    """Returns the region of each node that need run only in some branch.

    That is the innermost branch that holds all its uses. A transform may have merged calls of two branches,
    so the regions are found from the graph as it is now.
    """
    found: dict[Node, Region] = {}
    if not any(aten_op(node) is cond for node in graph.nodes):
        return found
    for node in reversed(graph.nodes):
        if node.op != "placeholder" and (is_in_branch(node) or is_getitem(node) or node.op == "get_attr"):
            uses = [region for user in node.users for region in _regions_of_uses(node, user, found)]
            found[node] = _enclosing(uses)
    for node in filter(is_getitem, graph.nodes):
        found[node] = found.get(first_input(node), ())
    return {node: region for node, region in found.items() if region}


def _regions_of_uses(operand: Node, user: Node, found: dict[Node, Region]) -> Iterator[Region]:
    region = found.get(user, ())
    if aten_op(user) is not cond:
        # A result that nothing uses has no say in where its call runs.
        if user.users or not is_getitem(user):
            yield region
        return
    arguments: Any = user.args
    predicate, if_true, if_false = arguments
    if operand is predicate:
        yield region
    if operand in if_true:
        yield (*region, (user, True))
    if operand in if_false:
        yield (*region, (user, False))


def _enclosing(inner: Sequence[Region]) -> Region:
    shared = takewhile(lambda branches: len(set(branches)) == 1, zip(*inner, strict=False))
    return tuple(branches[0] for branches in shared)
