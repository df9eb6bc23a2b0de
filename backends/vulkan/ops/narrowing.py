"""Finds int64 values that are known not to fit the 32 bits that the GPU gives them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.torch_internals import is_fake, schema_of

_INT32 = torch.iinfo(torch.int32)


class WideValues:
    def __init__(self) -> None:
        # So that a long chain of int64 calls is walked once, and not once for each of them.
        self._known: dict[Node, bool] = {}

    def reach(self, node: Node, constants: Mapping[Node, torch.Tensor]) -> bool:
        """A large number or constant enters this call, directly or through int64 tensors computed from it."""
        known, pending = self._known, [node]
        while pending:
            current = pending[-1]
            sources = list(filter(_is_int64, current.all_input_nodes))
            if unknown := [source for source in sources if source not in known]:
                pending += unknown
                continue
            if current in constants:
                values = _extremes(constants[current])
            else:
                values = _numbers(current) if sources or _is_int64(current) else []
            known[pending.pop()] = any(map(_is_large, values)) or any(known[source] for source in sources)
        return known[node]


def _is_int64(node: Node) -> bool:
    return any(tensor.dtype == torch.int64 for tensor in programs.tensors_of(node))


def _extremes(constant: torch.Tensor) -> list[int]:
    """The standard flow hands over fake weights. The builder checks the real ones, and raises."""
    return [] if is_fake(constant) or not constant.numel() else [int(value) for value in constant.aminmax()]


def _is_large(value: Any) -> bool:
    return isinstance(value, int) and not _INT32.min <= value <= _INT32.max


def _numbers(node: Node) -> list[Any]:
    """The arguments that are values. A slice's open end is large too, but is only a position."""
    if node.op != "call_function" or not isinstance(op := aten_op(node), OpOverload):
        return []
    args = arguments(node)
    values = (
        arg.name for arg in schema_of(op).arguments if "Tensor" in str(arg.type) or "number" in str(arg.type)
    )
    return [args.get(name) for name in values]
