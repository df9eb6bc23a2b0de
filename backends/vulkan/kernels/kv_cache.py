"""Kernels of decoders: the KV cache, attention over it, and the rotary embedding."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, State
from ptekit.backends.vulkan.ir.storage import ceil_div
from ptekit.backends.vulkan.kernels.kernel import Padding, Precision, kernel, variant_labels
from ptekit.backends.vulkan.kernels.matmul import precision_over_keys
from ptekit.backends.vulkan.kernels.parameter import BOOL, INT, NULL, NUMBER, SIZE, STATE, TENSOR
from ptekit.backends.vulkan.target import Needs
from ptekit.exir_ext.decoder_operators import attend, rotate
from ptekit.exir_ext.graph.sizes import Shape, bound
from ptekit.exir_ext.verdict import require

UPDATE_CACHE = "update_cache.default"
READ_CACHE = "llama.custom_sdpa.default"
UPDATE_AND_READ_CACHE = "sdpa_with_kv_cache.default"
ROTARY = "et_vk.apply_rotary_emb_hf.default"

# The settings of attention over the KV cache. The runtime fails to load any others.
CAUSAL = {"mask": None, "dropout": 0.0, "is_causal": True, "scale": None}
_SETTINGS = {"mask": NULL, "dropout": NUMBER, "is_causal": BOOL, "scale": NULL}


def _with_rows(rows: torch.Tensor, cache: torch.Tensor, position: int) -> torch.Tensor:
    """Returns the cache with `rows` written at `position`, and with every later position cleared.

    The shader clears as many later positions as its work groups overhang, so nothing may rely on those.
    """
    updated = cache.slice_scatter(rows, 1, position, position + rows.shape[1])
    updated[:, position + rows.shape[1] :] = 0
    return updated


@kernel(
    UPDATE_CACHE,
    {"rows": replace(TENSOR, layouts=lambda cache: (cache, Layout.BUFFER)), "cache": STATE, "position": SIZE},
    reference=_with_rows,
    layouts=[Layout.WIDTH, Layout.BUFFER],
    padding=Padding.FINITE,
    precision=Precision.RESCALES,
)
def update_cache(rows: Operand, cache: State, **_: object) -> list[Shape]:
    """Describes a write to the KV cache. The rows and the cache are (1, positions, heads, head size)."""
    require(rows.rank == cache.rank == 4 and rows.shape[0] == cache.shape[0] == 1, "a cache has one sequence")
    require(rows.shape[2:] == cache.shape[2:], "the rows do not match the cache")
    require(bound(cache.shape[3]) % 4 == 0, "the shader writes whole texels of each head")
    require(rows.bounds[1] <= cache.bounds[1], "there are more rows than the cache holds")
    return []


def score_bytes(query: Operand, keys: Operand, **_: object) -> int:
    """Returns the size of the attention scores, which are stored in tiles of 4x4."""
    _batch, count, heads, _size = query.bounds
    return 16 * query.dtype.itemsize * heads * ceil_div(count, 4) * ceil_div(keys.bounds[1], 4)


def _read(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, position: int, **_: object
) -> torch.Tensor:
    _batch, count, _heads, head_size = query.shape
    settings = {"is_causal": True, "scale": head_size**-0.5, "window": 0, "cap": 0.0, "bias": None}
    return attend(query, keys, values, torch.tensor([position]), count, **settings)


def _update_and_read(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    position: int,
    **_: object,
) -> tuple[torch.Tensor, ...]:
    keys = _with_rows(key, keys, position)
    values = _with_rows(value, values, position)
    return _read(query, keys, values, position), keys, values


_ATTENTION_FIELDS = {
    "layouts": [Layout.BUFFER],
    "precision": lambda keys, **_: precision_over_keys(keys.bounds[1]),
    # If the scores would fill the device's largest buffer, the runtime silently gives them a smaller one.
    "needs": lambda **args: [Needs(buffer_bytes=score_bytes(**args) + 1)],
    "scratch": lambda **args: 2 * score_bytes(**args),
    "work": lambda keys, **_: 2 * keys.bounds[1],
    "variant": lambda query, keys, **_: variant_labels(grouped=query.bounds[2] != keys.bounds[2]),
}


@kernel(
    READ_CACHE,
    {**dict.fromkeys(("query", "keys", "values"), TENSOR), "position": SIZE, **_SETTINGS},
    reference=_read,
    **_ATTENTION_FIELDS,
)
def read_cache(query: Operand, keys: Operand, values: Operand, **args: Any) -> Shape:
    """Describes causal attention. Query i sees the cache's rows up to `position + i`."""
    require(all(args[name] == value for name, value in CAUSAL.items()), "it does only plain causal attention")
    require(query.rank == keys.rank == 4 and query.shape[0] == keys.shape[0] == 1, "a cache has one sequence")
    require(keys.shape == values.shape and query.shape[3] == keys.shape[3], "the heads differ in size")
    require(query.bounds[3] % 4 == query.bounds[2] % keys.bounds[2] == 0, "the heads do not suit the shader")
    return query.shape


# This kernel allocates KV caches of its own. It takes only the shapes of the caches that it is given.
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
    **_ATTENTION_FIELDS,
)
def update_and_read_cache(key: Operand, value: Operand, **args: Any) -> Shape:
    update_cache(key, args["keys"])
    update_cache(value, args["values"])
    return read_cache(**args)


def _rotated(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, position: int
) -> tuple[torch.Tensor, ...]:
    rows = (table[position : position + query.shape[1]] for table in (cos, sin))
    return tuple(x.transpose(1, 2) for x in rotate(query.transpose(1, 2), key.transpose(1, 2), *rows))


@kernel(
    ROTARY,
    {**dict.fromkeys(("query", "key", "cos", "sin"), TENSOR), "position": SIZE},
    reference=_rotated,
    layouts=[Layout.WIDTH, Layout.BUFFER],
    variant=lambda query, cos, **_: variant_labels(partial=cos.bounds[1] < query.bounds[3]),
)
def rotary(query: Operand, key: Operand, cos: Operand, sin: Operand, **_: object) -> list[Shape]:
    """Describes the rotary embedding.

    The query and the key are (1, positions, heads, head size). The tables have a row for every position.
    """
    require(query.rank == key.rank == 4 and query.shape[0] == 1, "it rotates one sequence")
    require(key.bounds[2] <= query.bounds[2], "there are more heads of keys than of queries")
    require(cos.rank == 2 and cos.bounds == sin.bounds, "the tables do not match")
    require(cos.bounds[1] % 8 == query.bounds[3] % 4 == 0, "the halves that it rotates must be whole texels")
    return [query.shape, key.shape]
