"""Computes softmax(Q Kᵀ * scale + mask) V in one pass over the keys, so the scores never reach memory."""

import triton
import triton.language as tl


# Each block takes BLOCK_M queries of one head. Q, K and V must be dense in their last axis.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_flash_attention(  # type: ignore[no-untyped-def]
    Q, K, V, Mask, Out,
    heads, queries, keys,
    q_batch, q_head, q_row,
    k_batch, k_head, k_row,
    v_batch, v_head, v_row,
    mask_batch, mask_head, mask_row, mask_column,
    SCALE: tl.constexpr, IS_CAUSAL: tl.constexpr, MASK_KIND: tl.constexpr, PRECISION: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr, HEADS_PER_VALUE: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PROBLEM_ID: tl.constexpr,
):  # fmt: skip
    # One grid axis, since the others end at 65,535.
    blocks = tl.cdiv(queries, BLOCK_M)
    first_row = tl.program_id(0) % blocks * BLOCK_M
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    batch = (tl.program_id(0) // blocks // heads).to(tl.int64)
    rows = (first_row + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    key_axis, value_axis = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)

    Q += batch * q_batch + head * q_head + rows * q_row + key_axis[None, :]
    K += batch * k_batch + head // HEADS_PER_KEY * k_head + key_axis[:, None]
    V += batch * v_batch + head // HEADS_PER_VALUE * v_head + value_axis[None, :]
    q = tl.load(Q, mask=(rows < queries) & (key_axis[None, :] < KEY_SIZE), other=0.0)

    # For each row: the largest score so far, and the sums of weights and of values relative to it.
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    result = tl.zeros([BLOCK_M, VALUE_BLOCK], tl.float32)
    end = tl.minimum(keys, first_row + BLOCK_M) if IS_CAUSAL else keys
    for start in range(0, end, BLOCK_N):
        positions = (start + tl.arange(0, BLOCK_N)).to(tl.int64)
        columns = positions[None, :]
        k = tl.load(K + columns * k_row, mask=(columns < keys) & (key_axis[:, None] < KEY_SIZE), other=0.0)
        scores = tl.dot(q, k, input_precision=PRECISION) * SCALE

        visible = (rows < queries) & (columns < keys)
        if MASK_KIND != "none":
            offsets = batch * mask_batch + head * mask_head + rows * mask_row + columns * mask_column
            mask = tl.load(Mask + offsets, mask=visible, other=0)
            if MASK_KIND == "boolean":
                visible &= mask != 0
            else:
                scores += mask.to(tl.float32)
        if IS_CAUSAL:
            visible &= columns <= rows
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # While a row has seen nothing, subtracting its peak would give NaN.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        in_bounds = (positions[:, None] < keys) & (value_axis[None, :] < VALUE_SIZE)
        v = tl.load(V + positions[:, None] * v_row, mask=in_bounds, other=0.0)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision=PRECISION)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    # As in PyTorch, a wholly masked row gives zeros.
    result /= tl.where(total == 0, 1.0, total)[:, None]
    # Out is (batch, queries, heads, size), which is the order that the next layer usually wants.
    Out += ((batch * queries + rows) * heads + head) * VALUE_SIZE + value_axis[None, :]
    tl.store(Out, result.to(Out.dtype.element_ty), mask=(rows < queries) & (value_axis[None, :] < VALUE_SIZE))
