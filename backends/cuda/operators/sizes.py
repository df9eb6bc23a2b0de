"""Reads dynamic sizes without adding guards on them."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch

from ptekit.exir_ext.torch_internals import bound_sympy, environment_of

Size = int | torch.SymInt


def example_size(size: Size) -> int:
    """Returns a size's value in the example inputs, or its upper bound if it has no such value."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        _, upper = size_range(size)
        return int(upper)
    return int(size.node.hint)


def size_range(size: torch.SymInt) -> tuple[Any, Any]:
    """Returns the lower and upper bounds of a dynamic size, as SymPy numbers."""
    limits = bound_sympy(size.node.expr, environment_of(size).var_to_range)
    return limits.lower, limits.upper


def dynamic_sizes(shapes: Iterable[Iterable[Size]]) -> dict[sympy.Expr, torch.SymInt]:
    """Returns the dynamic sizes in these shapes, keyed by their expressions, in order of appearance."""
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return {size.node.expr: size for size in sizes if not size.node.expr.is_number}
