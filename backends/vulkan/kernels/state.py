"""Kernels of decoders: the cache, attention over it, and the rotary embedding."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, State
from ptekit.backends.vulkan.kernels.kernel import Padding, Precision, kernel
from ptekit.backends.vulkan.kernels.parameter import BOOL, INT, NULL, NUMBER, SIZE, STATE, TENSOR
from ptekit.backends.vulkan.target import Needs, groups_for
from ptekit.exir_ext.decoder_operators import attend, rotate
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import require

UPDATE_CACHE = "update_cache.default"
READ_CACHE = "llama.custom_sdpa.default"
UPDATE_AND_READ_CACHE = "sdpa_with_kv_cache.default"
ROTARY = "et_vk.apply_rotary_emb_hf.default"

# The runtime fails to load any other values of these.
CAUSAL = {"mask": None, "dropout": 0.0, "is_causal": True, "scale": None}
_SETTINGS = {"mask": NULL, "dropout": NUMBER, "is_causal": BOOL, "scale": NULL}


def _with_rows(rows: torch.Tensor, cache: torch.Tensor, position: int) -> torch.Tensor:
    """The shader clears as many later positions as its work groups overhang, so nothing may rely on them."""
    updated = cache.slice_scatter(rows, 1, position, position + rows.shape[1])
    updated[:, position + rows.shape[1] :] = 0
    return updated


@kernel(
    UPDATE_CACHE,
    {"rows": replace(TENSOR, layouts=lambda cache: (cache, Layout.BUFFER)), "cache": STATE, "position": SIZE},
    reference=_with_rows,
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.FINITE,
)
def update_cache(rows: Operand, cache: State, **_: object) -> list[Shape]:
    """Both are (1, positions, heads, head size)."""
    require(rows.rank == cache.rank == 4 and rows.shape[0] == cache.shape[0] == 1, "a cache has one sequence")
    require(rows.shape[2:] == cache.shape[2:], "the rows do not match the cache")
    require(bound(cache.shape[3]) % 4 == 0, "the shader writes whole texels of each head")
    require(rows.bounds[1] <= cache.bounds[1], "there are more rows than the cache holds")
    return []


def score_bytes(query: Operand, keys: Operand, **_: object) -> int:
    _batch, count, heads, _size = query.bounds
    return 64 * heads * groups_for(count, 4) * groups_for(keys.bounds[1], 4)


def _read(query: torch.Tensor, keys: Any, values: Any, position: int, **_: object) -> torch.Tensor:
    _batch, count, _heads, size = query.shape
    return attend(query, keys, values, torch.tensor([position]), count, True, size**-0.5, 0, 0.0, None)


def _update_and_read(
    query: Any, key: Any, value: Any, keys: Any, values: Any, position: int, **_: object
) -> Any:
    keys, values = _with_rows(key, keys, position), _with_rows(value, values, position)
    return _read(query, keys, values, position), keys, values


_READING = {
    "layouts": [Layout.BUFFER],
    "dtypes": [torch.float32],
    "precision": Precision.FLOAT32,
    # Scores that fill the device's largest buffer get a smaller one, without a word.
    "needs": lambda **args: [Needs(buffer_bytes=score_bytes(**args) + 1)],
    "scratch": lambda **args: 2 * score_bytes(**args),
    "work": lambda keys, **_: 2 * keys.bounds[1],
    "variant": lambda query, keys, **_: ["grouped"] * (query.bounds[2] != keys.bounds[2]),
}


@kernel(
    READ_CACHE,
    {**dict.fromkeys(("query", "keys", "values"), TENSOR), "position": SIZE, **_SETTINGS},
    reference=_read,
    **_READING,
)
def read_cache(query: Operand, keys: Operand, values: Operand, **args: Any) -> Shape:
    """The first query sees the rows up to `position`, and each next one a row more."""
    require(all(args[name] == value for name, value in CAUSAL.items()), "it is always causal, and no more")
    require(query.rank == keys.rank == 4 and query.shape[0] == keys.shape[0] == 1, "a cache has one sequence")
    require(keys.shape == values.shape and query.shape[3] == keys.shape[3], "the heads differ in size")
    require(query.bounds[3] % 4 == query.bounds[2] % keys.bounds[2] == 0, "the heads do not suit the shader")
    return query.shape


# It allocates caches of its own. Those that it is given lend only their shapes.
@kernel(
    UPDATE_AND_READ_CACHE,
    {
        **dict.fromkeys(("query", "key", "value"), TENSOR),
        **dict.fromkeys(("keys", "values"), STATE),
        "position": SIZE,
        "unused_length": INT,
        **_SETTINGS,
    },
    reference=_update_and_read,
    **_READING,
)
def update_and_read_cache(key: Operand, value: Operand, **args: Any) -> Shape:
    update_cache(key, args["keys"])
    update_cache(value, args["values"])
    return read_cache(**args)


def _rotated(query: Any, key: Any, cos: Any, sin: Any, position: int) -> tuple[torch.Tensor, ...]:
    rows = (table[position : position + query.shape[1]] for table in (cos, sin))
    return tuple(x.transpose(1, 2) for x in rotate(query.transpose(1, 2), key.transpose(1, 2), *rows))


@kernel(
    ROTARY,
    {**dict.fromkeys(("query", "key", "cos", "sin"), TENSOR), "position": SIZE},
    reference=_rotated,
    layouts=[Layout.WIDTH, Layout.BUFFER],
    variant=lambda query, cos, **_: ["partial"] * (cos.bounds[1] < query.bounds[3]),
)
def rotary(query: Operand, key: Operand, cos: Operand, sin: Operand, **_: object) -> list[Shape]:
    """Both are (1, positions, heads, head size). The tables have a row for every position."""
    require(query.rank == key.rank == 4 and query.shape[0] == 1, "it turns one sequence")
    require(key.bounds[2] <= query.bounds[2], "there are more heads of keys than of queries")
    require(cos.rank == 2 and cos.bounds == sin.bounds, "the tables do not match")
    require(cos.bounds[1] % 8 == query.bounds[3] % 4 == 0, "the halves that it turns must be whole texels")
    return [query.shape, key.shape]
