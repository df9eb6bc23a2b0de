"""The operators by which a graph holds a decoder's cache and its rotary embedding.

A `position` is a tensor whose first element counts. No CPU kernel has these operators, so a call that no
backend takes is replaced by its entry in DEFINITIONS.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor


def _places(position: Tensor, count: int) -> Tensor:
    return position[:1] + torch.arange(count, device=position.device)


def _rows_at(table: Tensor, position: Tensor, count: int) -> Tensor:
    return table.index_select(0, _places(position, count))


def _write_rows(cache: Tensor, rows: Tensor, position: Tensor) -> Tensor:
    """Both are (1, positions, heads, head size).

    A backend may leave anything in the rows after these, and in any that were never written.
    """
    return cache.index_copy(1, _places(position, rows.shape[1]), rows)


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
) -> Tensor:
    """Over a cache that ends with `count` rows at `position`. If it is causal, those are the queries' own.

    A query then sees only the last `window` keys, unless that is 0, and `bias` has a row for each head and a
    column for each distance. Scores are squeezed below `cap`, unless that is 0.
    """
    places = _places(position, count) if is_causal else position[:1] + torch.full((1,), count - 1)
    distances = places[:, None] - torch.arange(keys.shape[1])
    is_visible = (distances >= 0) & (distances < window) if window else distances >= 0
    group = query.shape[2] // keys.shape[2]
    query, keys, values = (x[0].transpose(0, 1) for x in (query, keys, values))
    keys, values = (x[:, None].expand(-1, group, -1, -1).flatten(0, 1) for x in (keys, values))
    scores = (query * scale) @ keys.mT
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores if bias is None else scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
    return (
        (scores.masked_fill(~is_visible, -math.inf).softmax(-1) @ values).transpose(0, 1)[None].contiguous()
    )


def _attend_eagerly(
    query: Tensor, keys: Tensor, values: Tensor, position: Tensor, count: int, *rest: Any
) -> Tensor:
    filled = int(position[0]) + count
    return _attend(query, keys[:, :filled], values[:, :filled], position, count, *rest)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the first half of each head's leading elements against the second.

    Both are (1, heads, positions, head size). `cos` and `sin` have a row for each position, whose halves are
    equal, and which is as long as the part that turns.
    """
    half = cos.shape[1] // 2
    cos, sin = cos[:, :half], sin[:, :half]

    def turned(x: Tensor) -> Tensor:
        first, second = x[..., :half], x[..., half : 2 * half]
        rest = [x[..., 2 * half :]] if x.shape[-1] > 2 * half else []
        return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], -1).contiguous()

    return turned(query), turned(key)


_library = torch.library.Library("ptekit", "FRAGMENT")
DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def _define(
    schema: str, definition: Callable[..., Any], outline: Callable[..., Any], eager: Any = None
) -> Any:
    """`outline` gives the shapes alone, so that tracing need not go through the definition."""
    name = _library.define(schema)
    _library.impl(name, eager or definition, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ptekit::{name}", outline, lib=_library)
    DEFINITIONS[op := getattr(torch.ops.ptekit, name).default] = definition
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
attend = _define(
    "attend(Tensor query, Tensor keys, Tensor values, Tensor position, SymInt count, bool is_causal, "
    "float scale, int window, float cap, Tensor? bias) -> Tensor",
    _attend,
    lambda query, _, values, *__: query.new_empty(*query.shape[:3], values.shape[3]),
    _attend_eagerly,
)
rotate = _define(
    "rotate(Tensor query, Tensor key, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    _rotate,
    lambda query, key, *_: (query.new_empty(query.shape), key.new_empty(key.shape)),
)
