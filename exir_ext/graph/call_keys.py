"""Gives equivalent calls the same key, so that what is computed for one can be reused for the others."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg


def call_key(node: Node, constants: Container[Node]) -> tuple[Any, ...] | None:
    """Returns a cache key made of a call's operator, its arguments and its tensors' types.

    Returns None if the result or an input is neither a tensor nor a size.
    """
    inputs = node.all_input_nodes
    values: list[Any] = [source.meta.get("val") for source in (node, *inputs)]
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in values):
        return None
    types = tuple(map(_type_key, values))
    # An input is identified by its position and by whether it is a constant, and not by its name.
    roles = {operand: (position, operand in constants) for position, operand in enumerate(inputs)}
    return node.target, types, repr(map_arg((node.args, node.kwargs), roles.get))


def _type_key(value: torch.Tensor | torch.SymInt) -> Any:
    if isinstance(value, torch.SymInt):
        # Another method may have the same formula with other ranges, so the shape environment is part of the
        # key.
        return value.node.expr, id(value.node.shape_env)
    numbers = (*value.shape, *value.stride(), value.storage_offset())
    return value.dtype, tuple(number if isinstance(number, int) else _type_key(number) for number in numbers)
