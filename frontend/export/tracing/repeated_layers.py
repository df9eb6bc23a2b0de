"""Traces the first layer of each kind, and gives the other layers copies of its nodes.

While the module is traced, two markers enclose each of these layers, and name its inputs and its outputs. A
repeated layer has only empty stand-ins for its outputs between them, which the copies then replace.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import has_side_effect
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.graph.operators import written_inputs
from ptekit.exir_ext.torch_internals import fake_like
from ptekit.exir_ext.verdict import require
from ptekit.frontend.patches import MODULE_FORWARD
from ptekit.frontend.tasks.base.prepared import RepeatedLayer

_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define("layer_boundary(str path, Tensor[] tensors) -> ()")
_library.impl("layer_boundary", lambda *_: None, "CompositeExplicitAutograd")
_boundary = has_side_effect(torch.ops.ptekit.layer_boundary.default)


class _Span(NamedTuple):
    """A layer's part of the graph."""

    start: Node
    body: list[Node]
    end: Node

    @property
    def path(self) -> Any:
        return self.start.args[0]

    @property
    def inputs(self) -> Any:
        return self.start.args[1]

    @property
    def outputs(self) -> Any:
        return self.end.args[1]

    @property
    def operands(self) -> set[Node]:
        """The nodes from outside that the layer uses."""
        return {operand for node in self.body for operand in node.all_input_nodes}.difference(self.body)


def trace_repeating(
    module: torch.nn.Module, repeats: Sequence[RepeatedLayer], trace: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """Calls `trace` with the repeated layers left out, and then puts them into its program.

    Raises a Refusal if the trace shows that some layer's nodes would not do for another.
    """
    named = list(module.named_modules(remove_duplicate=False))
    paths = {layer: path for path, layer in named}
    # PyTorch then finds paths through proxies of the modules, which a replaced `forward` would bypass.
    require(len(paths) == len(named), "a module has two paths")
    with ExitStack() as stack:
        for layer, forward in _marked_forwards(repeats, paths).items():
            stack.enter_context(MODULE_FORWARD.applied(forward, on=layer))
        program = trace()
    spans = _spans(program)
    weights = programs.weights(program)
    # A tied weight has a placeholder for each of its names.
    placeholders = {weight: node for node, weight in weights.items()}
    for repeat in repeats:
        require({paths[repeat.original], paths[repeat.layer]} <= spans.keys(), "a layer was not traced")
        replaced_weights = {
            node: placeholders[repeat.weights[weight]]
            for node, weight in weights.items()
            if repeat.weights.get(weight, weight) is not weight
        }
        _copy_layer(spans[paths[repeat.original]], spans[paths[repeat.layer]], replaced_weights)
    for span in spans.values():
        program.graph.erase_node(span.start)
        program.graph.erase_node(span.end)
    program.graph_module.recompile()
    return program


def _marked_forwards(
    repeats: Sequence[RepeatedLayer], paths: Mapping[torch.nn.Module, str]
) -> dict[torch.nn.Module, Callable[..., Any]]:
    """Returns a replacement for the `forward` of each repeated layer, and of each original."""
    # The inputs and the result of each original, once it has been traced.
    traced: dict[torch.nn.Module, tuple[list[torch.Tensor], Any]] = {}

    def original(layer: torch.nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = _tensors((args, kwargs))
        _boundary(paths[layer], inputs)
        result = run(*args, **kwargs)
        _boundary(paths[layer], _tensors(result))
        traced[layer] = inputs, result
        return result

    def stand_in(repeat: RepeatedLayer, /, *args: Any, **kwargs: Any) -> Any:
        inputs = _tensors((args, kwargs))
        _boundary(paths[repeat.layer], inputs)
        original_inputs, original_result = traced[repeat.original]
        # An input that the original passes on is passed on here too.
        replacements = {output: torch.empty_like(output) for output in _tensors(original_result)}
        replacements.update(zip(original_inputs, inputs, strict=True))
        result = tree_map_only(torch.Tensor, replacements.__getitem__, original_result)
        _boundary(paths[repeat.layer], _tensors(result))
        repeat.skip()
        return result

    forwards: dict[torch.nn.Module, Callable[..., Any]] = {}
    for repeat in repeats:
        forwards[repeat.original] = partial(original, repeat.original, repeat.original.forward)
        forwards[repeat.layer] = partial(stand_in, repeat)
    return forwards


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _spans(program: ExportedProgram) -> dict[str, _Span]:
    spans = {}
    markers = program.graph.find_nodes(op="call_function", target=_boundary)
    for start, end in zip(markers[::2], markers[1::2], strict=True):
        body = []
        node = start.next
        while node is not end:
            body.append(node)
            node = node.next
        span = _Span(start, body, end)
        spans[span.path] = span
    return spans


def _copy_layer(original: _Span, repeat: _Span, replaced_weights: Mapping[Node, Node]) -> None:
    """Puts copies of the original's nodes, on the repeat's inputs and weights, in place of its stand-ins."""
    copies = {**dict(zip(original.inputs, repeat.inputs, strict=True)), **replaced_weights}
    stand_ins = dict(zip(original.outputs, repeat.outputs, strict=True))
    _require_copyable(original, replaced_weights)
    storages = _Storages(original, copies | stand_ins)
    graph = repeat.end.graph
    with graph.inserting_before(repeat.end):
        for node in original.body:
            value = node.meta.get("val")
            # A size is the same in both layers.
            if not isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat):
                copy = graph.node_copy(node, lambda operand: copies.get(operand, operand))
                copy.meta["val"] = tree_map_only(torch.Tensor, storages.copy, value)
                _move_to_layer(copy, original.path, repeat.path)
                copies[node] = copy
    for output, stand_in in stand_ins.items():
        if stand_in in repeat.body:
            stand_in.replace_all_uses_with(copies[output])
    for node in reversed(repeat.body):
        if not node.users:
            graph.erase_node(node)


def _require_copyable(original: _Span, weights: Collection[Node]) -> None:
    for node in original.body:
        require(node.op == "call_function", "a layer has a subgraph")
        require(not programs.depends_on_data(node), "a layer has a size that depends on data")
    # Later calls would have to take such a tensor from the call that wrote to it.
    foreign = {storage_of(node.meta.get("val")) for node in original.operands.difference(weights)}
    written = {storage_of(tensor.meta["val"]) for node in original.body for tensor in written_inputs(node)}
    require(written.isdisjoint(foreign), "a layer writes to a tensor that is not its own")
    # The stand-in for an output starts where its storage does.
    offsets = {str(output.meta["val"].storage_offset()) for output in original.outputs}
    require(offsets <= {"0"}, "a layer returns a later part of a tensor")
    # A user outside could have handed the layer an alias of its weight, which a copy would then share.
    outside_users = {user for weight in weights for user in weight.users} - set(original.body)
    require(not outside_users, "a layer's weight is used outside it")


class _Place(NamedTuple):
    """Where the copies go of the fake tensors that lie in one storage."""

    # A tensor in the copies' storage, and how much further into it they start.
    base: torch.Tensor
    shift: Any = 0


class _Storages:
    """Copies a layer's fake tensors, so that the copies alias each other just as those do."""

    def __init__(self, original: _Span, counterparts: Mapping[Node, Node]) -> None:
        shared = chain.from_iterable(map(programs.tensors_of, original.operands))
        self._places = {storage_of(tensor): _Place(tensor) for tensor in shared}
        for node, counterpart in counterparts.items():
            old = node.meta["val"]
            new = counterpart.meta["val"]
            require(_layout(old) == _layout(new), "two layers differ in the layouts of their tensors")
            # Each layer may be given its own slice of one tensor.
            self._places[storage_of(old)] = _Place(new, shift=new.storage_offset() - old.storage_offset())

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = storage_of(tensor)
        if place := self._places.get(storage):
            return fake_like(tensor, place.base, tensor.storage_offset() + place.shift)
        copy = fake_like(tensor, None, tensor.storage_offset())
        self._places[storage] = _Place(copy)
        return copy


def _layout(tensor: torch.Tensor) -> str:
    """Describes a tensor as text, since to compare symbolic sizes would add guards on them."""
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()}"


def _move_to_layer(node: Node, old_path: str, new_path: str) -> None:
    """Makes a copied node name the modules of its own layer."""
    modules = {}
    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        if f"{path}.".startswith(f"{old_path}."):
            modules[key.replace(old_path, new_path, 1)] = new_path + path.removeprefix(old_path), kind
        else:
            modules[key] = path, kind
    node.meta["nn_module_stack"] = modules
    if "torch_fn" in node.meta:
        # The name tells one call of a function from all others.
        name, function = node.meta["torch_fn"]
        node.meta["torch_fn"] = f"{name}_{new_path}", function
