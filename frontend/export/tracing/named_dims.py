"""Traces a model whose named `Dim`s `torch.export` refuses.

`torch.export` refuses a `Dim` unless it can prove every guard for the whole range, and often it cannot. Such
a model is traced again with the same ranges as hints. Its guards are then tested, like any others.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.graph.axes import Axis, InputAxes
from ptekit.exir_ext.graph.domain import Guard
from ptekit.frontend.eager.running import Inputs


def as_auto_dims(inputs: Inputs, dims: Sequence[dict[int, Any]]) -> torch.export.ShapesCollection | None:
    """Returns the same ranges as `Dim.AUTO`, or None if a range has no bound or is derived from another."""
    shapes = torch.export.ShapesCollection()
    for value, input_dims in zip(tree_leaves(inputs), dims, strict=True):
        ranged = {axis: dim for axis, dim in input_dims.items() if hasattr(dim, "max") and dim != Dim.STATIC}
        if any(hasattr(dim, "root") or not isinstance(dim.max, int) for dim in ranged.values()):
            return None
        if ranged:
            shapes[value] = {axis: Dim.AUTO(min=dim.min, max=dim.max) for axis, dim in ranged.items()}
    return shapes


def ties_among(axes: InputAxes, dims: Sequence[dict[int, Any]]) -> list[Guard]:
    """Returns an equality for each two axes that have the same `Dim`, unless tracing has joined them."""
    if not dims:
        return []
    first: dict[str, Axis] = {}
    ties = []
    for axis in axes:
        dim = dims[axis.position].get(axis.number)
        if isinstance(dim, Dim):
            other = first.setdefault(dim.__name__, axis)
            if other.formula != axis.formula:
                ties.append(Guard(sympy.Eq(other.formula, axis.formula)))
    return ties
