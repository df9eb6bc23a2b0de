"""Folds clamps into the range of the rounding that follows them."""

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op, first_input, set_arguments
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS, clamp_bounds
from ptekit.exir_ext.transforms.transform import Transform


@Transform
def fold_clamps_into_grids(editor: Editor) -> None:
    """Narrows each `round_to_grid` so that it does the work of the clamps before it, and removes those.

    Rounding is monotonic, so this is exact. An earlier rounding with the same scale is a clamp too.
    """
    _merge_equal_roundings(editor)
    for rounding in editor.calls(round_to_grid):
        while _fold_input(editor, rounding):
            pass


def _merge_equal_roundings(editor: Editor) -> None:
    """Lets one rounding serve all users, where PT2E gives each its own."""
    earliest: dict[tuple[object, ...], Node] = {}
    for rounding in editor.calls(round_to_grid):
        first = earliest.setdefault(tuple(arguments(rounding).values()), rounding)
        if first is not rounding:
            absorb(first, rounding)
            editor.replace(rounding, first)


def _fold_input(editor: Editor, rounding: Node) -> bool:
    """Folds a rounding's input into it if that is a clamp, and says whether it did."""
    clamp, scale, zero, low, high = arguments(rounding).values()
    bounds = _bounds(editor, clamp, scale)
    if bounds is None or len(clamp.users) > 1 or first_input(clamp).meta["val"].dtype != torch.float32:
        return False
    _, _, low, high = Grid(scale, zero, low, high).clamped(*bounds)
    if not (low <= zero <= high and low < high):
        return False
    set_arguments(rounding, x=first_input(clamp), low=low, high=high)
    absorb(rounding, clamp)
    editor.erase(clamp)
    return True


def _bounds(editor: Editor, node: Node, scale: float) -> tuple[float, float] | None:
    """Returns the range to which a node clamps, if it is a clamp or a rounding with this scale."""
    if not editor.is_call(node, *CLAMPS, round_to_grid):
        return None
    if aten_op(node) is not round_to_grid:
        return clamp_bounds(node)
    _, *parameters = arguments(node).values()
    grid = Grid(*parameters)
    return grid.bounds if grid.scale == scale else None
