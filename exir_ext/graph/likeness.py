"""Tells when two calls are alike, so that what is found for one holds for the other."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg


def likeness_of(node: Node, constants: Container[Node]) -> tuple[Any, ...] | None:
    """Its operator, its arguments, and its tensors' types. None if a value is neither a tensor nor a size."""
    values: list[Any] = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in values):
        return None
    tensors = tuple(map(_outline, values))
    roles = {read: (position, read in constants) for position, read in enumerate(node.all_input_nodes)}
    return node.target, tensors, repr(map_arg((node.args, node.kwargs), roles.get))


def _outline(value: torch.Tensor | torch.SymInt) -> Any:
    if isinstance(value, torch.SymInt):
        # Another method may have the same formula, for other ranges.
        return value.node.expr, id(value.node.shape_env)
    numbers = (*value.shape, *value.stride(), value.storage_offset())
    return value.dtype, tuple(each if isinstance(each, int) else _outline(each) for each in numbers)
