"""Split-K attention over the filled part of a KV cache, so that even one token fills the GPU with blocks.

A row is one query of one head. The query heads that share a key head are neighbouring rows, so they read it
once. Each key head has SLOTS blocks: the fewer tiles of rows there are, the more parts the keys are split in.
A block writes up to ROWS rows. A ring of CONTEXT rows holds each key at its position modulo that length.
"""

import triton
import triton.language as tl


# For each row and each part of the keys, this writes the attention output and the log-sum-exp of the scores.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_attend_in_parts(  # type: ignore[no-untyped-def]
    Q, K, V, Position, Bias, OutValues, OutLogs, queries, count,
    SCALE: tl.constexpr, IS_CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    DISTANCES: tl.constexpr, CONTEXT: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    SLOTS: tl.constexpr, MOST_PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr, IS_RING: tl.constexpr, PRECISION: tl.constexpr, PROBLEM_ID: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0), tl.program_id(1)
    tiles = tl.cdiv(queries * GROUP, BLOCK_M)
    parts = tl.minimum(SLOTS // tiles, MOST_PARTS)
    if slot < tiles * parts:
        rows = slot // parts * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens, own_heads = tl.minimum(rows // GROUP, queries - 1), head * GROUP + rows % GROUP
        position = tl.load(Position).to(tl.int32)
        places = position + (tokens if IS_CAUSAL else tl.zeros_like(tokens) + count - 1).to(tl.int32)
        first = tl.maximum(tl.min(places, 0) + 1 - WINDOW, 0) if WINDOW > 0 else 0
        end = tl.max(places, 0) + 1
        if not IS_RING:
            end = tl.minimum(end, CONTEXT)
        span = tl.cdiv(tl.cdiv(end - first, parts), BLOCK_N) * BLOCK_N
        low = first + slot % parts * span
        high = tl.minimum(low + span, end)

        key_axis, value_axis = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
        starts = (tokens.to(tl.int64) * HEADS * GROUP + own_heads) * KEY_SIZE
        q = tl.load(Q + starts[:, None] + key_axis[None, :], mask=key_axis[None, :] < KEY_SIZE, other=0.0)
        peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        result = tl.zeros([BLOCK_M, VALUE_BLOCK], tl.float32)
        for start in range(low, high, BLOCK_N):
            keys = start + tl.arange(0, BLOCK_N)
            cells = (keys % CONTEXT if IS_RING else keys).to(tl.int64) * HEADS + head
            is_filled = keys < high
            has_key = is_filled[None, :] & (key_axis[:, None] < KEY_SIZE)
            k = tl.load(K + cells[None, :] * KEY_SIZE + key_axis[:, None], mask=has_key, other=0.0)
            scores = tl.dot(q, k, input_precision=PRECISION) * SCALE
            if CAP > 0:
                scores = ptekit_tanh(scores / CAP) * CAP
            distances = places[:, None] - keys[None, :]
            visible = (distances >= 0) & is_filled[None, :]
            if WINDOW > 0:
                visible &= distances < WINDOW
            if Bias is not None:
                columns = own_heads[:, None] * DISTANCES + tl.minimum(distances, DISTANCES - 1)
                scores += tl.load(Bias + columns, mask=visible, other=0.0).to(tl.float32)
            scores = tl.where(visible, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            # While a row has seen nothing, subtracting its peak would give NaN.
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
            has_value = is_filled[:, None] & (value_axis[None, :] < VALUE_SIZE)
            v = tl.load(V + cells[:, None] * VALUE_SIZE + value_axis[None, :], mask=has_value, other=0.0)
            result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision=PRECISION)
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak

        lines = (head * SLOTS + slot).to(tl.int64) * ROWS + tl.arange(0, BLOCK_M)
        is_row, total = rows < queries * GROUP, tl.where(total == 0, 1.0, total)
        elements = lines[:, None] * VALUE_BLOCK + value_axis[None, :]
        tl.store(OutValues + elements, result / total[:, None], mask=is_row[:, None])
        tl.store(OutLogs + lines, peak + tl.log(total), mask=is_row)


# Each block combines the parts of one row, weighted by their log-sum-exps.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_join_parts(  # type: ignore[no-untyped-def]
    Values, Logs, Sinks, Out, queries,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    SLOTS: tl.constexpr, MOST_PARTS: tl.constexpr, PARTS_BLOCK: tl.constexpr, BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    token, own_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    parts = tl.minimum(SLOTS // tl.cdiv(queries * GROUP, BLOCK_M), MOST_PARTS)
    row, part = token * GROUP + own_head % GROUP, tl.arange(0, PARTS_BLOCK)
    lines = (own_head // GROUP * SLOTS + row // BLOCK_M * parts + part) * ROWS + row % BLOCK_M
    logs = tl.load(Logs + lines, mask=part < parts, other=float("-inf"))
    largest = tl.max(logs, 0)
    shares, axis = tl.exp(logs - largest), tl.arange(0, VALUE_BLOCK)
    total = tl.sum(shares, 0)
    if Sinks is not None:
        total += tl.exp(tl.load(Sinks + own_head).to(tl.float32) - largest)
    values = tl.load(
        Values + lines[:, None] * VALUE_BLOCK + axis[None, :], mask=shares[:, None] > 0, other=0.0
    )
    result = tl.sum(values * shares[:, None], 0) / total
    Out += (token * HEADS * GROUP + own_head) * VALUE_SIZE + axis
    tl.store(Out, result.to(Out.dtype.element_ty), mask=axis < VALUE_SIZE)


# Near 0, where the usual formula would lose digits, this uses the Taylor series.
@triton.jit
def ptekit_tanh(x):  # type: ignore[no-untyped-def]
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315 - square * 62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))
