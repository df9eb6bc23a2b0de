"""Implements `ptekit::attend`, attention over a KV cache, with a split-K kernel and a combining kernel."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ptekit.backends.cuda.operators.attention import MATMUL_DTYPES, MAX_HEAD_SIZE
from ptekit.backends.cuda.operators.sizes import Size, size_range
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import MULTIPROCESSORS, TilingProblem, next_power_of_two, padded
from ptekit.exir_ext.graph.operators import arguments
from ptekit.exir_ext.verdict import require

# The combining kernel holds the values of all parts of a row at once. This bounds their number.
_MAX_COMBINED_ELEMENTS = 8192
# With two, a multiprocessor has a block to run while the other waits for memory.
_BLOCKS_PER_MULTIPROCESSOR = 2


def require_cached_attention(node: Node, options: CudaOptions) -> None:
    """Raises a Refusal if the kernels cannot take the call, which is then decomposed."""
    query, keys, values = (arguments(node)[name].meta["val"] for name in ("query", "keys", "values"))
    require(options.triton_kernel_mode == "ON", "triton_kernel_mode is OFF")
    require(query.dtype in MATMUL_DTYPES, f"the kernel for a KV cache does not take {query.dtype}")
    require(query.dtype == keys.dtype == values.dtype, "the KV cache has another dtype than the queries")
    fixed_sizes = (*keys.shape, *values.shape, *query.shape[2:])
    require(all(isinstance(size, int) for size in fixed_sizes), "the kernel needs a KV cache of a fixed size")
    require(
        max(keys.shape[3], values.shape[3]) <= MAX_HEAD_SIZE,
        f"the kernel takes heads of size {MAX_HEAD_SIZE} or less",
    )


def cached_attention(
    selector: TileSelector,
    tf32: bool,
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
    """Computes attention in two launches. After `tf32` come the arguments of `ptekit::attend`."""
    from ptekit.backends.cuda.kernels.cached_attention import ptekit_attend_in_parts, ptekit_join_parts

    queries = query.shape[1]
    _, context, heads, key_size = keys.shape
    value_size = values.shape[3]
    # This many query heads share each head of the KV cache.
    group = query.shape[2] // heads
    visible_keys = min(window or context, context)
    signature = Signature.of(
        ProblemKind.CACHED_ATTENTION,
        query.dtype,
        tf32,
        keys=keys.shape,
        values=values.shape,
        group=group,
        window=window,
    )
    problem = TilingProblem(
        batch=heads,
        m=group,
        n=visible_keys,
        k=max(key_size, value_size),
        itemsize=query.element_size(),
        is_attention=True,
        key=str(signature),
    )
    problem_id, tile = selector.select(problem)

    # A slot is one block of one head. It takes one tile of rows over one part of the keys.
    wanted_slots = math.ceil(_BLOCKS_PER_MULTIPROCESSOR * MULTIPROCESSORS / heads)
    value_block = padded(value_size)
    max_parts = min(wanted_slots, math.ceil(visible_keys / tile.n), _MAX_COMBINED_ELEMENTS // value_block)
    max_tiles = math.ceil(_upper_bound(queries) * group / tile.m)
    slots = max(max_tiles, min(wanted_slots, max_tiles * max_parts))
    rows_per_slot = min(tile.m, _upper_bound(queries) * group)
    shared_constants = {
        "HEADS": heads,
        "GROUP": group,
        "VALUE_SIZE": value_size,
        "VALUE_BLOCK": value_block,
        "SLOTS": slots,
        "MOST_PARTS": max_parts,
        "BLOCK_M": tile.m,
        "ROWS": rows_per_slot,
    }
    log_sums = query.new_empty(heads * slots * rows_per_slot, dtype=torch.float32)
    partial_values = log_sums.new_empty(len(log_sums), value_block)
    out = query.new_empty(*query.shape[:3], value_size)
    torch.library.wrap_triton(ptekit_attend_in_parts)[(slots, heads)](
        query.contiguous(),
        keys.contiguous(),
        values.contiguous(),
        position,
        None if bias is None else bias.contiguous(),
        partial_values,
        log_sums,
        queries,
        count,
        SCALE=float(scale),
        IS_CAUSAL=is_causal,
        WINDOW=window,
        CAP=float(cap),
        DISTANCES=0 if bias is None else bias.shape[1],
        CONTEXT=context,
        KEY_SIZE=key_size,
        KEY_BLOCK=padded(key_size),
        BLOCK_N=tile.n,
        IS_RING=is_ring,
        PRECISION="tf32" if tf32 else "ieee",
        PROBLEM_ID=problem_id,
        **shared_constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    torch.library.wrap_triton(ptekit_join_parts)[(queries, heads * group)](
        partial_values,
        log_sums,
        None if sinks is None else sinks.contiguous(),
        out,
        queries,
        PARTS_BLOCK=next_power_of_two(max_parts),
        **shared_constants,
        num_warps=4,
    )
    return out


def _upper_bound(size: Size) -> int:
    if isinstance(size, int):
        return size
    _, upper = size_range(size)
    return int(upper)
