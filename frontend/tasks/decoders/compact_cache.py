"""A KV cache that takes memory only for the rows that have been written to it.

A check writes a few hundred rows, and reaches late positions by repeating them. Plain caches would take the
memory of the whole context for that, in every layer at once.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.decoder_operators import attend, write_ring, write_rows
from ptekit.exir_ext.torch_internals import schema_of, wrapper_tensor

aten = torch.ops.aten


class CompactCache(torch.Tensor):
    """A tensor of (1, positions, heads, head size) that holds each distinct row once.

    Writing rows and selecting positions keep it compact. Any other operator gets a plain copy for that call.
    """

    # It is (1, rows, heads, head size), and its first row is zeros.
    rows: torch.Tensor
    # It is (1, positions), and has the number of each position's row.
    numbers: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor, numbers: torch.Tensor) -> Self:
        layout = torch.empty(*numbers.shape, *rows.shape[2:], device="meta")
        cache = wrapper_tensor(cls, layout.shape, layout.stride(), 0, rows.dtype)
        cache.rows = rows
        cache.numbers = numbers
        return cache

    @classmethod
    def zeros_like(cls, cache: torch.Tensor) -> Self:
        rows = torch.zeros(1, 1, *cache.shape[2:], dtype=cache.dtype)
        return cls.of(rows, numbers=torch.zeros(cache.shape[:2], dtype=torch.int64))

    def expanded(self, length: int | None = None) -> torch.Tensor:
        """Returns a plain copy of the first `length` positions, or of all."""
        return self.rows.index_select(1, self.numbers[0, :length])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op in (write_rows, write_ring):
            return _written(op, *args)
        if op is attend:
            return _attended(*args)
        if op is aten.index_select.default and args[1] == 1:
            cache, axis, positions = args
            return cls.of(cache.rows, cache.numbers.index_select(axis, positions))
        if op is aten.zero_.default:
            return _assigned(args[0], cls.zeros_like(args[0]))
        if op is aten.copy_.default and all(isinstance(cache, cls) for cache in args[:2]):
            return _assigned(*args[:2])
        # A write through a view would reach only the copy.
        if schema_of(op).is_mutable or op.is_view:
            raise NotImplementedError(f"a compact KV cache cannot take {op}")
        args, kwargs = tree_map_only(cls, cls.expanded, (args, kwargs or {}))
        return op(*args, **kwargs)


def _written(
    write: OpOverload, cache: CompactCache, rows: torch.Tensor, position: torch.Tensor
) -> CompactCache:
    """Appends the rows, and has the operator itself put their numbers in place."""
    new_numbers = torch.arange(rows.shape[1])[None] + cache.rows.shape[1]
    return CompactCache.of(torch.cat([cache.rows, rows], 1), write(cache.numbers, new_numbers, position))


def _attended(
    query: torch.Tensor,
    keys: CompactCache,
    values: CompactCache,
    position: torch.Tensor,
    count: int,
    *settings: Any,
) -> torch.Tensor:
    filled = int(position[0]) + count
    return attend(query, keys.expanded(filled), values.expanded(filled), position, count, *settings)


def _assigned(target: CompactCache, source: CompactCache) -> CompactCache:
    target.rows = source.rows
    target.numbers = source.numbers
    return target
