"""Finds the quantization parameters of a call's inputs and result."""

import json
from typing import NamedTuple

from torch.fx import Graph, Node

from ptekit.exir_ext.encodings.grid import Grid, grid_of
from ptekit.exir_ext.encodings.int8_costs import activations_of
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.operators import aten_op, to_edge
from ptekit.exir_ext.graph.provenance import mark, marked
from ptekit.exir_ext.verdict import Refusal

_GRIDS = "ptekit_grids"
_CALIBRATED = "ptekit_calibrated"
_NOT_CALIBRATED = (
    "the model has no calibrated int8 activations: export it with --quantize int8 "
    "--option activations=int8 --calibrate FILE"
)
_LEFT_IN_FLOATS = "one of its tensors has no int8 range, since quantization left it in floats"


class CallGrids(NamedTuple):
    """The grids of a call's `activations_of`, in order, and that of its result."""

    inputs: tuple[Grid, ...]
    result: Grid


def grids_of(call: Node) -> CallGrids:
    """Returns the grids of a call that is to run in int8, or raises a Refusal that says why it has none.

    Such a call reads only roundings, and its only user is a rounding. For a rounding itself, both grids are
    its own. An integer-only backend gets the same answer where a partition's boundary hides a neighbour.
    """
    if grid := grid_of(call):
        return CallGrids((grid,), grid)
    if grids := _grids_around(call) or _recorded_grids(call):
        return grids
    targets = (round_to_grid, to_edge(round_to_grid))
    has_roundings = any(call.graph.find_nodes(op="call_function", target=target) for target in targets)
    raise Refusal(_LEFT_IN_FLOATS if has_roundings or marked(call, _CALIBRATED) else _NOT_CALIBRATED)


def record_grids(graph: Graph) -> None:
    """Marks each int8 call with its grids, so that `grids_of` knows them inside any partition."""
    for node in graph.nodes:
        if node.op == "call_function" and (grids := _grids_around(node)):
            mark(node, _GRIDS, json.dumps([str(aten_op(node)), *grids]))


def mark_calibrated(graph: Graph) -> None:
    """Marks the calls of a graph that was calibrated and yet has no rounding, for `grids_of` to say so."""
    for node in graph.nodes:
        if node.op == "call_function":
            mark(node, _CALIBRATED, "true")


def _grids_around(call: Node) -> CallGrids | None:
    result = grid_of(*call.users) if len(call.users) == 1 else None
    if result is None:
        return None
    inputs = tuple(map(grid_of, activations_of(call)))
    return CallGrids(tuple(filter(None, inputs)), result) if inputs and all(inputs) else None


def _recorded_grids(call: Node) -> CallGrids | None:
    if not (text := marked(call, _GRIDS)):
        return None
    operator, inputs, result = json.loads(text)
    # The parts of a decomposition inherit the mark, but not the operator.
    if operator != str(aten_op(call)):
        return None
    return CallGrids(tuple(Grid(*grid) for grid in inputs), Grid(*result))
