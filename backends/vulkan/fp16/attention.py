"""What attention over a KV cache loses in fp16.

The plain causal kernel sums each product of a query and a key in fp16, and scales it only afterwards. So a
score can overflow or lose its digits while the queries, the keys and the result are all far from doing so.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.fx import Node, map_arg

from ptekit.exir_ext.decoder_operators import DEFINITIONS, attend
from ptekit.exir_ext.graph.operators import arguments, aten_op

# The error is measured on this many of the last queries, and on this many of the last keys.
_QUERIES_TRIED = 8
_KEYS_TRIED = 512


def has_fp16_scores(node: Node) -> bool:
    """Says whether a node is attention whose scores follow its dtype. The general kernel's are float32."""
    if aten_op(node) is not attend:
        return False
    args = arguments(node)
    return bool(args["cap"] or args["sinks"]) or not (args["window"] or args["bias"])


def query_factor(node: Node) -> float:
    """Returns the part of the scale that the queries get, since the kernel's own is 1 / sqrt(head size)."""
    args = arguments(node)
    return abs(args["scale"]) * math.sqrt(args["query"].meta["val"].shape[-1])


class OperandRecorder:
    """Keeps the values that a decoder's operators read during a run, since a watcher sees only results."""

    def __init__(self) -> None:
        self._values: dict[Node, Any] = {}

    def record(self, node: Node, value: Any) -> Any:
        """Keeps a node's value if such an operator reads it, and returns the value."""
        if any(aten_op(user) in DEFINITIONS for user in node.users):
            self._values[node] = value
        return value

    def arguments_of(self, node: Node) -> list[Any]:
        return list(map_arg(tuple(arguments(node).values()), self._values.__getitem__))


@dataclass(frozen=True)
class AttentionSample:
    """The operands of one call, as the kernel gets them. Each is (heads, positions, head size)."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor

    @classmethod
    def of(cls, node: Node, operands: OperandRecorder) -> Self:
        """Takes the operands from a run, with only the filled rows of the caches."""
        query, keys, values, position, count, *_ = operands.arguments_of(node)
        filled = int(position[0]) + count
        group = query.shape[2] // keys.shape[2]
        return cls(
            queries=query[0].transpose(0, 1) * query_factor(node),
            keys=keys[0, :filled].transpose(0, 1).repeat_interleave(group, 0),
            values=values[0, :filled].transpose(0, 1).repeat_interleave(group, 0),
        )

    def largest_product(self) -> float:
        """Returns a bound on the product of any query and any key of a head, however they are rotated."""
        longest_queries = self.queries.norm(dim=-1).amax(-1)
        longest_keys = self.keys.norm(dim=-1).amax(-1)
        return float((longest_queries * longest_keys).max())

    def error_from_scores(self) -> float:
        """Returns the RMS error that fp16 scores cause in the result, relative to its mean magnitude."""
        queries = self.queries[:, -_QUERIES_TRIED:, None]
        keys = self.keys[:, None, -_KEYS_TRIED:]
        values = self.values[:, -_KEYS_TRIED:]
        terms = queries * keys
        # Unlike PyTorch, NumPy rounds every partial sum.
        with np.errstate(all="ignore"):
            rounded_sums = torch.from_numpy(terms.half().numpy().cumsum(-1)[..., -1]).float()
        exact = (terms.sum(-1) / math.sqrt(terms.shape[-1])).softmax(-1) @ values
        rounded = (rounded_sums / math.sqrt(terms.shape[-1])).softmax(-1) @ values
        error = (rounded - exact).square().mean().sqrt() / exact.abs().mean().clamp(min=1e-30)
        return float(error.nan_to_num(1, 1))
