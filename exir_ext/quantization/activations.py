"""Rounds the inputs and results of int8 calls to grids that cover their calibrated ranges."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.int8_costs import Int8Call
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.provenance import inherit
from ptekit.exir_ext.transforms.grid_clamps import fold_clamps_into_grids

# A grid is this much narrower than its range, so that both ends of a clamp saturate it despite rounding.
_NARROWING = 1 - 2**-20


def round_activations(
    editor: Editor, calls: Sequence[Int8Call], ranges: Mapping[Node, tuple[float, float]]
) -> list[tuple[float, int] | None]:
    """Inserts the `round_to_grid` nodes of these calls. Returns each tensor's scale and zero point."""
    grids: dict[Node, tuple[float, int] | None] = {}
    for call in calls:
        for x in call.inputs:
            grids.setdefault(x, _grid_for(*ranges[x]))
        grids[call.result] = grids[call.inputs[0]] if call.keeps_grid else _grid_for(*ranges[call.result])

    int8_users = {call.node for call in calls}
    int8_results = {call.result for call in calls}
    positions = {node: position for position, node in enumerate(editor.graph.nodes)}
    # The users are listed before any node is added, since a new node has no position.
    users_by_tensor = {
        x: [user for user in x.users if x in int8_results or user in int8_users] for x in grids
    }
    for x, users in users_by_tensor.items():
        if (grid := grids[x]) and users:
            rounded = editor.call(min(users, key=positions.__getitem__), round_to_grid, x, *grid, -128, 127)
            if x in int8_results:
                inherit(rounded, x)
            for user in users:
                user.replace_input_with(x, rounded)
    fold_clamps_into_grids.rewrite(editor)
    return list(grids.values())


def _grid_for(low: float, high: float) -> tuple[float, int] | None:
    """Returns the scale and zero point for a range that includes zero, or None if it is empty or infinite."""
    scale = float(torch.tensor((high - low) / 255 * _NARROWING))
    if not torch.finfo(torch.float32).tiny < scale < math.inf:
        return None
    return scale, -128 - round(low / scale)
