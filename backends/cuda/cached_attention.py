"""Puts the kernels for a cache in the place of `ptekit::attend`."""

import math
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.cuda.attention import LARGEST_HEAD, MATRIX_DTYPES
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.shapes import size_range
from ptekit.backends.cuda.signatures import Kind, Signature
from ptekit.backends.cuda.tiles import MULTIPROCESSORS, Problem, Tiling, padded
from ptekit.exir_ext.graph.operators import arguments
from ptekit.exir_ext.verdict import require

# The second kernel holds the values of all parts of a row at once.
_MOST_JOINED = 8192


def require_cached_attention(node: Node, options: CudaOptions) -> None:
    """A call that is refused is replaced by its definition."""
    query, keys, values = (arguments(node)[name].meta["val"] for name in ("query", "keys", "values"))
    require(options.triton_kernel_mode == "ON", "triton_kernel_mode is OFF")
    require(query.dtype in MATRIX_DTYPES, f"the kernel for a cache does not take {query.dtype}")
    require(query.dtype == keys.dtype == values.dtype, "the cache has another dtype than the queries")
    fixed = (*keys.shape, *values.shape, *query.shape[2:])
    require(all(isinstance(size, int) for size in fixed), "the kernel needs a cache of a fixed size")
    require(
        max(keys.shape[3], values.shape[3]) <= LARGEST_HEAD,
        f"the kernel takes heads of size {LARGEST_HEAD} or less",
    )


def cached_attention(
    tiling: Tiling,
    tf32: bool,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    position: torch.Tensor,
    count: int,
    is_causal: bool,
    scale: float,
    window: int,
    cap: float,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """Traces as two launches. After `tf32`, its arguments are the operator's."""
    from ptekit.backends.cuda.kernels.cached_attention import ptekit_attend_in_parts, ptekit_join_parts

    queries: Any = query.shape[1]
    (_, context, heads, key_size), value_size = keys.shape, values.shape[3]
    group, reach = query.shape[2] // heads, min(window or context, context)
    layouts = {"keys": keys.shape, "values": values.shape}
    signature = Signature.of(Kind.CACHED_ATTENTION, query.dtype, tf32, **layouts, group=group, window=window)
    size = max(key_size, value_size)
    number, tile = tiling.choose(
        Problem(heads, group, reach, size, query.element_size(), True, str(signature))
    )

    # Twice over, so that a multiprocessor has a block to run while another waits for memory.
    wanted = math.ceil(2 * MULTIPROCESSORS / heads)
    most_parts = min(wanted, math.ceil(reach / tile.n), _MOST_JOINED // padded(value_size))
    most_queries = queries if isinstance(queries, int) else int(size_range(queries)[1])
    most_tiles = math.ceil(most_queries * group / tile.m)
    slots = max(most_tiles, min(wanted, most_tiles * most_parts))
    shared = {
        "HEADS": heads,
        "GROUP": group,
        "VALUE_SIZE": value_size,
        "VALUE_BLOCK": padded(value_size),
        "SLOTS": slots,
        "MOST_PARTS": most_parts,
        "BLOCK_M": tile.m,
    }
    logs = query.new_empty(heads * slots * tile.m, dtype=torch.float32)
    parts, out = logs.new_empty(len(logs), padded(value_size)), query.new_empty(*query.shape[:3], value_size)
    query = query.contiguous()
    torch.library.wrap_triton(ptekit_attend_in_parts)[(slots, heads)](
        *(
            query,
            keys.contiguous(),
            values.contiguous(),
            position,
            bias if bias is None else bias.contiguous(),
        ),
        *(parts, logs, queries, count),
        SCALE=float(scale),
        IS_CAUSAL=is_causal,
        WINDOW=window,
        CAP=float(cap),
        DISTANCES=0 if bias is None else bias.shape[1],
        CONTEXT=context,
        KEY_SIZE=key_size,
        KEY_BLOCK=padded(key_size),
        BLOCK_N=tile.n,
        PRECISION="tf32" if tf32 else "ieee",
        PROBLEM_ID=number,
        **shared,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    torch.library.wrap_triton(ptekit_join_parts)[(queries, heads * group)](
        parts, logs, out, queries, PARTS_BLOCK=1 << (most_parts - 1).bit_length(), **shared, num_warps=4
    )
    return out
