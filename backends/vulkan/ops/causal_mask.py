"""The mask that general attention adds to its scores over a KV cache."""

import math
from dataclasses import dataclass

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.ops.arithmetic import multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import take
from ptekit.exir_ext.graph.sizes import Size

# A mask of more elements than this is computed on each run, so that the file need not hold it.
_LARGEST_TABLE = 2**22
# The score of a masked position. Every real score vanishes beside it, and times any distance it is finite.
_MASKED_SCORE = -1e30


@dataclass(frozen=True)
class CausalMask:
    """A mask for the longest chunk of queries, after as many earlier keys as a query can see.

    It depends only on the distance from query to key, so the mask of any other call is a range of its
    columns. The queries that share a head of keys have neighbouring rows.
    """

    chunk: int
    heads: int
    kv_heads: int
    # How many of the last keys a query sees, with its own.
    window: int
    # What is added for a visible key, by head and distance.
    bias: Weight | None

    @property
    def earlier_keys(self) -> int:
        """Returns the number of columns before the first query's own. It makes the rows whole texels."""
        return self.window - 1 + -(self.window - 1 + self.chunk) % 4

    def columns(self, builder: Builder, earlier_keys: Size, count: Size) -> Operand:
        """Returns the mask for `count` keys, of which `earlier_keys` come before the first query's own."""
        start = builder.materialize_size(self.earlier_keys - earlier_keys)
        end = builder.materialize_size(start + count)
        # Rounding a count up to whole texels may take three more columns.
        key_positions = torch.arange(-self.earlier_keys, self.chunk + 3)[None, None, None]
        query_positions = torch.arange(self.chunk).repeat_interleave(self.heads // self.kv_heads)[:, None]
        if self.bias or key_positions.numel() * query_positions.numel() <= _LARGEST_TABLE:
            return take(builder, self._table(query_positions - key_positions), -1, start, end)

        builder.keep_in_float32("it computes indices in floats")
        keys = take(builder, Weight.of(key_positions.float()), -1, start, end)
        distances = subtract(builder, Weight.of(query_positions.float()), keys)
        nearest_visible = unary(builder, "aten.clamp.default", distances, 0, self.window - 1)
        excesses = unary(builder, "aten.abs.default", subtract(builder, distances, nearest_visible))
        return multiply(builder, excesses, _MASKED_SCORE)

    def _table(self, distances: torch.Tensor) -> Weight:
        is_hidden = (distances < 0) | (distances >= self.window)
        mask = Weight.of(torch.where(is_hidden, -math.inf, 0.0))
        if self.bias is None:
            return mask

        def with_bias(mask: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            by_kv_head = bias.unflatten(0, (self.kv_heads, -1))
            head_in_group = torch.arange(mask.shape[2])[:, None] % by_kv_head.shape[1]
            return mask + by_kv_head[:, head_in_group, distances[0, 0].clamp(0, bias.shape[1] - 1)]

        return Weight.derive(with_bias, mask, self.bias)
