"""Implements `topk` of short rows, such as a router's, by ranks. The runtime has no kernel for it."""

import torch
from torch import Tensor
from torch.fx import Node

from ptekit.exir_ext.graph.operators import arguments, aten, aten_op

# Each element is compared with every other of its row.
_LONGEST_ROW = 512


def is_short_top_k(node: Node) -> bool:
    if aten_op(node) is not aten.topk.default:
        return False
    args = arguments(node)
    x = args["self"].meta["val"]
    if not (x.dim() and isinstance(args["k"], int) and args["k"] > 0):
        return False
    length = x.shape[args["dim"]]
    return isinstance(length, int) and length <= _LONGEST_ROW


def top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Ranks each element by the number that come before it. NaN is the largest, and ties keep their order."""
    rows = x.transpose(dim, -1)
    places = torch.arange(rows.shape[-1], device=x.device)
    element = rows[..., :, None]
    other = rows[..., None, :]
    high, low = (other, element) if largest else (element, other)
    is_ahead = (high > low) | ((high != high) & (low == low))
    is_not_behind = (high >= low) | (high != high)
    ranks = (is_ahead | (is_not_behind & (places < places[:, None]))).sum(-1)
    has_rank = ranks[..., None, :] == torch.arange(k, device=x.device)[:, None]
    indices = (has_rank * places).sum(-1)
    return rows.gather(-1, indices).transpose(dim, -1), indices.transpose(dim, -1)
