"""Chooses the calls that read and write int8 activations, for the least cost on a backend."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import cast

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs, activations_of
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.minimum_cut import Conversion, calls_to_narrow
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS, clamp_bounds
from ptekit.exir_ext.transforms.sensitive_calls import sensitivity_of


def choose_int8_calls(editor: Editor, int8_layers: Container[Node], costs: Int8Costs) -> list[Int8Call]:
    """Returns the calls to run in int8, in graph order. `int8_layers` are those whose weights may be int8."""
    candidates = int8_candidates(editor, int8_layers, costs.is_integer_only)
    savings = {call: costs.saving(call) for call in candidates}
    possible = {call: saving for call, saving in savings.items() if saving is not None}
    return cheapest_calls(possible, costs.conversion)


def int8_candidates(editor: Editor, int8_layers: Container[Node], any_call: bool) -> Sequence[Int8Call]:
    """Returns the calls of the kinds that usually have int8 kernels, or of any kind, in graph order."""
    calls = []
    # Only these are added or joined in int8. A transformer's residual stream has too many outliers.
    feature_maps: set[Node] = set()
    results: set[Node] = set()
    for node in editor.graph.nodes:
        layer = layer_of(node)
        if layer and (layer.kind is LayerKind.LINEAR or layer.is_convolution) and node in int8_layers:
            inputs: tuple[Node, ...] = (layer.input,)
        elif _is_plain_add(node) and not feature_maps.isdisjoint(node.all_input_nodes):
            inputs = cast(tuple[Node, ...], node.args[:2])
        elif aten_op(node) is aten.cat.default and not feature_maps.isdisjoint(node.all_input_nodes):
            inputs = tuple(arguments(node)["tensors"])
        elif aten_op(node) is aten.max_pool2d.default:
            inputs = (first_input(node),)
        elif any_call and not layer and node not in results and _is_float_call(node):
            inputs = activations_of(node)
        else:
            continue
        call = Int8Call(node, inputs, result=node)
        if not call.keeps_grid:
            call = Int8Call(node, inputs, result=_after_clamp(editor, node))
        results.add(call.result)
        if not layer or layer.is_convolution:
            feature_maps.add(call.result)
        are_activations = all(
            x.meta["val"].dtype == torch.float32 and x not in editor.constants for x in inputs
        )
        # An integer cannot hold a NaN.
        if are_activations and PINNED not in node.meta and not sensitivity_of(node).keeps_nans:
            calls.append(call)
    return calls


def _is_float_call(node: Node) -> bool:
    """Says whether a node calls an ATen operator on float tensors, and gives one float32 tensor."""
    is_aten = getattr(aten_op(node), "namespace", None) == "aten"
    gives_floats = getattr(node.meta.get("val"), "dtype", None) == torch.float32
    return is_aten and gives_floats and bool(activations_of(node))


def _is_plain_add(node: Node) -> bool:
    """Says whether a node adds two tensors of one shape, and scales neither."""
    if aten_op(node) is not aten.add.Tensor:
        return False
    left, right, alpha = arguments(node).values()
    if alpha != 1 or not all(isinstance(x, Node) and torch.is_tensor(x.meta["val"]) for x in (left, right)):
        return False
    # Comparing dynamic sizes themselves would add guards.
    return str(left.meta["val"].shape) == str(right.meta["val"].shape)


def _after_clamp(editor: Editor, node: Node) -> Node:
    """Returns the clamp that is a node's only user, if a grid can take its place, and otherwise the node."""
    users = list(node.users)
    bounds = clamp_bounds(users[0]) if len(users) == 1 and editor.is_call(users[0], *CLAMPS) else None
    # Every grid includes zero.
    return users[0] if bounds and bounds[0] <= 0 <= bounds[1] else node


def converted_tensors(calls: Sequence[Int8Call]) -> list[Node]:
    """Returns the tensors of these calls that another call writes or reads in floats."""
    inside = {node for call in calls for node in (call.node, call.result)}
    tensors = dict.fromkeys(tensor for call in calls for tensor in call.tensors)
    return [tensor for tensor in tensors if not inside.issuperset((tensor, *tensor.users))]


def cheapest_calls(
    savings: Mapping[Int8Call, int],
    conversion: Callable[[Node], int],
    rounding: Callable[[Node], int] = lambda _: 0,
) -> list[Int8Call]:
    """Returns the calls whose savings most exceed the conversions and the roundings that they need."""
    if not savings:
        return []
    always_converted = set(converted_tensors(list(savings)))
    neighbours: dict[Node, list[Int8Call]] = defaultdict(list)
    for call in savings:
        for tensor in call.tensors:
            neighbours[tensor].append(call)
    conversions = (
        Conversion(conversion(tensor), calls, tensor in always_converted, rounding(tensor))
        for tensor, calls in neighbours.items()
    )
    return _with_adjoining_views(calls_to_narrow(savings, conversions), list(savings))


def _with_adjoining_views(chosen: Sequence[Int8Call], candidates: Sequence[Int8Call]) -> list[Int8Call]:
    """Adds the views at either end of a run of int8 calls, which only move its conversion.

    The minimum cut leaves such a tie in floats, and an integer-only backend could then not take the view.
    """
    inside = {node for call in chosen for node in (call.node, call.result)}
    views = [call for call in candidates if call.is_view]
    for view in views:
        if view.inputs[0] in inside and len(view.inputs[0].users) == 1:
            inside.add(view.node)
    for view in reversed(views):
        if inside.issuperset(view.node.users):
            inside.add(view.node)
    return [call for call in candidates if call.node in inside]
