"""Rounds the inputs and results of int8 calls to grids that cover their calibrated ranges."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.int8_costs import Int8Call
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.provenance import inherit
from ptekit.exir_ext.transforms.grid_clamps import fold_clamps_into_grids


def round_activations(
    editor: Editor, calls: Sequence[Int8Call], ranges: Mapping[Node, tuple[float, float]]
) -> list[tuple[float, int] | None]:
    """Inserts the `round_to_grid` nodes of these calls. Returns each tensor's scale and zero point."""
    grids: dict[Node, Grid | None] = {}
    for call in calls:
        for x in call.inputs:
            grids.setdefault(x, Grid.covering(*ranges[x]))
        grids[call.result] = grids[call.inputs[0]] if call.keeps_grid else Grid.covering(*ranges[call.result])

    int8_users = {call.node for call in calls}
    int8_results = {call.result for call in calls}
    positions = {node: position for position, node in enumerate(editor.graph.nodes)}
    # The users are listed before any node is added, since a new node has no position.
    users_by_tensor = {
        x: [user for user in x.users if x in int8_results or user in int8_users] for x in grids
    }
    for x, users in users_by_tensor.items():
        if (grid := grids[x]) and users:
            rounded = editor.call(min(users, key=positions.__getitem__), round_to_grid, x, *grid)
            if x in int8_results:
                inherit(rounded, x)
            for user in users:
                user.replace_input_with(x, rounded)
    fold_clamps_into_grids.rewrite(editor)
    return [grid and (grid.scale, grid.zero) for grid in grids.values()]
