"""The operators that represent a decoder's KV cache, its rotary embedding and its experts in a graph.

A `position` argument is a tensor of which only the first element is read. These operators have no CPU
kernels, so a call that no backend accepts is replaced by its decomposition in DEFINITIONS.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor


def _positions_from(position: Tensor, count: int) -> Tensor:
    return position[:1] + torch.arange(count, device=position.device)


def _rows_at(table: Tensor, position: Tensor, count: int) -> Tensor:
    """Returns `count` consecutive rows of a table, starting at `position`."""
    return table.index_select(0, _positions_from(position, count))


def _write_rows(cache: Tensor, rows: Tensor, position: Tensor) -> Tensor:
    """Returns the cache with `rows` written at `position`. Both are (1, positions, heads, head size).

    A backend may leave arbitrary values in the rows after the written ones, and in rows that were never
    written.
    """
    return cache.index_copy(1, _positions_from(position, rows.shape[1]), rows)


def _write_ring(cache: Tensor, rows: Tensor, position: Tensor) -> Tensor:
    """Returns the cache with each of `rows` written at its position modulo the cache's length."""
    return cache.index_copy(1, _positions_from(position, rows.shape[1]) % cache.shape[1], rows)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    count: int,
    is_causal: bool,
    scale: float,
    window: int,
    cap: float,
    bias: Tensor | None,
    sinks: Tensor | None = None,
    *,
    is_ring: bool = False,
) -> Tensor:
    """Computes attention over a KV cache whose last valid rows are the `count` rows at `position`.

    If the attention is causal, those rows are the queries' own. A query then sees only the last `window`
    keys, unless `window` is 0, and `bias` has a row for each head and a column for each distance between a
    query and a key. Scores are soft-capped at `cap`, unless `cap` is 0. `sinks` has a score for each head,
    which takes its share of the softmax and has no value. A ring holds each position's row at that position
    modulo its length, which must be at least `window + count - 1`.
    """
    if is_causal:
        query_positions = _positions_from(position, count)
    else:
        # Every query sees what a query at the last valid position would see.
        query_positions = position[:1] + torch.full((1,), count - 1)
    distances = query_positions[:, None] - torch.arange(keys.shape[1])
    if is_ring:
        distances = distances % keys.shape[1]
    is_visible = distances <= query_positions[:, None] if is_ring else distances >= 0
    if window:
        is_visible = is_visible & (distances < window)

    queries_per_key = query.shape[2] // keys.shape[2]
    query, keys, values = (x[0].transpose(0, 1) for x in (query, keys, values))
    keys, values = (x[:, None].expand(-1, queries_per_key, -1, -1).flatten(0, 1) for x in (keys, values))
    scores = (query * scale) @ keys.mT
    if cap:
        scores = (scores / cap).tanh() * cap
    if bias is not None:
        scores = scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
    scores = scores.masked_fill(~is_visible, -math.inf)
    if sinks is None:
        probabilities = scores.softmax(-1)
    else:
        sink_scores = sinks.to(scores.dtype)[:, None, None].expand(-1, scores.shape[1], 1)
        probabilities = torch.cat([sink_scores, scores], -1).softmax(-1)[..., 1:]
    return (probabilities @ values).transpose(0, 1)[None].contiguous()


def _attend_eagerly(
    query: Tensor, keys: Tensor, values: Tensor, position: Tensor, count: int, *rest: Any
) -> Tensor:
    """Computes `_attend` on only the filled part of the cache, whose length is known in eager mode."""
    filled = int(position[0]) + count
    keys = keys[:, :filled]
    values = values[:, :filled]
    _, scale, window, cap, *of_each_head = rest
    if query.shape[1] > 1 or any(x is not None for x in of_each_head):
        return _attend(query, keys, values, position, count, *rest)
    # One token's queries that share a head of keys can be rows of that head, which saves copying the cache.
    rows = query[:, 0].unflatten(1, (keys.shape[2], -1)).transpose(1, 2)
    attended = _attend(rows, keys, values, position, count, False, scale, window, cap, None)
    return attended.transpose(1, 2).flatten(1, 2)[:, None].contiguous()


def _attend_ring(*arguments: Any, **keywords: Any) -> Tensor:
    return _attend(*arguments, **keywords, is_ring=True)


def _attention_result(query: Tensor, _keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], values.shape[3])


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding, which pairs the two halves of each head's leading elements.

    `query` and `key` are (1, heads, positions, head size). `cos` and `sin` have a row for each position. A
    row is as long as the rotated part of a head, and its two halves are equal.
    """
    half = cos.shape[1] // 2
    cos = cos[:, :half]
    sin = sin[:, :half]

    def rotated(x: Tensor) -> Tensor:
        first = x[..., :half]
        second = x[..., half : 2 * half]
        rest = [x[..., 2 * half :]] if x.shape[-1] > 2 * half else []
        return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], -1).contiguous()

    return rotated(query), rotated(key)


def _rotary_rows(frequencies: Tensor, position: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the cosines and sines of `count` tokens, which all turn at the frequencies of the last one.

    `frequencies` has a row for each position.
    """
    positions = _positions_from(position, count)
    angles = positions[:, None].float() * frequencies.index_select(0, position[:1] + (count - 1))
    return angles.cos(), angles.sin()


def _expert_linear(x: Tensor, weight: Tensor, chosen: Tensor, count: int, is_summed: bool) -> Tensor:
    """Applies the linear layers of each token's experts, and returns each result or their sum.

    `chosen` is (tokens, choices), and numbers experts from 0 to `count` - 1. `weight` has the rows of one
    expert after those of another. `x` has a row for each token, or one for each of its choices.
    """
    rows = x[:, None] if x.dim() == 2 else x
    outputs = weight.shape[0] // count
    of_every_expert = torch.nn.functional.linear(rows, weight).view(-1, outputs)
    first_results = torch.arange(rows.shape[0] * rows.shape[1], device=x.device) * count
    wanted = first_results.view(-1, rows.shape[1]) + chosen
    results = of_every_expert.index_select(0, wanted.flatten()).view(*chosen.shape, outputs)
    return results.sum(1) if is_summed else results


def _expert_linear_eagerly(x: Tensor, weight: Tensor, chosen: Tensor, count: int, is_summed: bool) -> Tensor:
    """Computes `_expert_linear` with each expert on its own tokens alone, which are known in eager mode."""
    rows = x[:, None].expand(*chosen.shape, -1) if x.dim() == 2 else x
    weights = weight.unflatten(0, (count, -1))
    results = x.new_zeros(*chosen.shape, weights.shape[1])
    for expert in chosen.unique().tolist():
        is_own = chosen == expert
        results[is_own] = torch.nn.functional.linear(rows[is_own], weights[expert])
    return results.sum(1) if is_summed else results


def _empty_expert_results(x: Tensor, weight: Tensor, chosen: Tensor, count: int, is_summed: bool) -> Tensor:
    return x.new_empty(*chosen.shape[: 1 if is_summed else 2], weight.shape[0] // count)


_library = torch.library.Library("ptekit", "FRAGMENT")
# Maps each of these operators to its decomposition into ATen operators.
DEFINITIONS: dict[Any, Callable[..., Any]] = {}
# Maps each to the function that computes it in eager mode. Unlike the operator, the function has a gradient.
EAGER_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def _define(
    schema: str,
    definition: Callable[..., Any],
    fake: Callable[..., Any],
    eager: Callable[..., Any] | None = None,
) -> Any:
    """Registers an operator and returns it.

    `fake` computes only shapes, so that tracing need not run the definition. `eager`, if it is given, takes
    the place of the definition in eager mode.
    """
    name = _library.define(schema)
    _library.impl(name, eager or definition, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ptekit::{name}", fake, lib=_library)
    op = getattr(torch.ops.ptekit, name).default
    DEFINITIONS[op] = definition
    EAGER_FUNCTIONS[op] = eager or definition
    return op


rows_at = _define(
    "rows_at(Tensor table, Tensor position, SymInt count) -> Tensor",
    _rows_at,
    lambda table, _, count: table.new_empty(count, *table.shape[1:]),
)
write_rows = _define(
    "write_rows(Tensor cache, Tensor rows, Tensor position) -> Tensor",
    _write_rows,
    lambda cache, *_: cache.new_empty(cache.shape),
)
_ATTENTION_SCHEMA = (
    "(Tensor query, Tensor keys, Tensor values, Tensor position, SymInt count, bool is_causal, "
    "float scale, int window, float cap, Tensor? bias, Tensor? sinks=None) -> Tensor"
)
attend = _define(f"attend{_ATTENTION_SCHEMA}", _attend, _attention_result, _attend_eagerly)
attend_ring = _define(f"attend_ring{_ATTENTION_SCHEMA}", _attend_ring, _attention_result)
write_ring = _define(
    "write_ring(Tensor cache, Tensor rows, Tensor position) -> Tensor",
    _write_ring,
    lambda cache, *_: cache.new_empty(cache.shape),
)
rotate = _define(
    "rotate(Tensor query, Tensor key, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    _rotate,
    lambda query, key, *_: (query.new_empty(query.shape), key.new_empty(key.shape)),
)
rotary_rows = _define(
    "rotary_rows(Tensor frequencies, Tensor position, SymInt count) -> (Tensor, Tensor)",
    _rotary_rows,
    lambda frequencies, _, count: tuple(frequencies.new_empty(count, frequencies.shape[1]) for _ in range(2)),
)
expert_linear = _define(
    "expert_linear(Tensor x, Tensor weight, Tensor chosen, int count, bool is_summed) -> Tensor",
    _expert_linear,
    _empty_expert_results,
    _expert_linear_eagerly,
)
