"""Computes X Wᵀ + bias for a single row, where all the time goes into reading W."""

import triton
import triton.language as tl


# Returns the dequantized tile of W for the COUNT `outputs` and the SIZE inputs from `start`.
# Each run of STEP inputs shares one scale.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_weights(  # type: ignore[no-untyped-def]
    W, Scales, Zeros, outputs, start, w_output, w_input,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    exists = outputs[:, None] < N
    W += outputs[:, None] * w_output
    if BITS == 4:
        pairs = (start // 2 + tl.arange(0, SIZE // 2))[None, :]
        packed = tl.load(W + pairs, mask=exists & (pairs < (K + 1) // 2), other=0).to(tl.int32)
        tile = tl.reshape(tl.join(packed & 15, packed >> 4), [COUNT, SIZE]) - 8
    else:
        inputs = (start + tl.arange(0, SIZE))[None, :]
        tile = tl.load(W + inputs.to(tl.int64) * w_input, mask=exists & (inputs < K), other=0)
    if GROUPS > 0:
        groups = (start + tl.arange(0, SIZE // STEP) * STEP)[None, :] // GROUP
        places, has_scale = outputs[:, None] * GROUPS + groups, exists & (groups < GROUPS)
        steps = tl.reshape(tile.to(tl.float32), [COUNT, SIZE // STEP, STEP])
        if Zeros is not None:
            steps -= tl.load(Zeros + places, mask=has_scale, other=0.0)[:, :, None]
        tile = tl.reshape(
            steps * tl.load(Scales + places, mask=has_scale, other=0.0)[:, :, None], [COUNT, SIZE]
        )
    return tile


# The host code cannot branch on a size. So where more rows may come, as in a prompt, this kernel takes those
# too, in tiles of BLOCK_M rows. BLOCK_M is 0 where there is always one row.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_row_product(  # type: ignore[no-untyped-def]
    X, W, Scales, Zeros, Bias, Out, rows, w_output, w_input,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    ROW_N: tl.constexpr, ROW_K: tl.constexpr, ROW_STEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_STEP: tl.constexpr,
    PRECISION: tl.constexpr, PROBLEM_ID: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    if BLOCK_M == 0 or rows == 1:
        own = block * ROW_N + tl.arange(0, ROW_N)
        terms = tl.zeros([ROW_N, ROW_K], tl.float32)
        for start in range(0, K, ROW_K):
            inputs = start + tl.arange(0, ROW_K)
            row = tl.load(X + inputs, mask=inputs < K, other=0.0)
            strip = ptekit_weights(
                W, Scales, Zeros, own, start, w_output, w_input,
                N, K, BITS, GROUP, GROUPS, ROW_N, ROW_K, ROW_STEP,
            )  # fmt: skip
            terms += strip.to(row.dtype).to(tl.float32) * row.to(tl.float32)[None, :]
        sums = tl.sum(terms, 1)
        if Bias is not None:
            sums += tl.load(Bias + own, mask=own < N, other=0.0).to(tl.float32)
        tl.store(Out + own, sums.to(Out.dtype.element_ty), mask=own < N)
    elif block < tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N):
        # Neighbouring blocks read the same weights.
        lines = (block % tl.cdiv(rows, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        outputs = block // tl.cdiv(rows, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)
        result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in tl.range(0, K, BLOCK_K, num_stages=2):
            columns = (start + tl.arange(0, BLOCK_K))[None, :]
            x = tl.load(X + lines * K + columns, mask=(lines < rows) & (columns < K), other=0.0)
            tile = ptekit_weights(
                W, Scales, Zeros, outputs, start, w_output, w_input,
                N, K, BITS, GROUP, GROUPS, BLOCK_N, BLOCK_K, BLOCK_STEP,
            )  # fmt: skip
            result = tl.dot(x, tl.trans(tile.to(x.dtype)), result, input_precision=PRECISION)
        if Bias is not None:
            result += tl.load(Bias + outputs, mask=outputs < N, other=0.0).to(tl.float32)[None, :]
        is_inside = (lines < rows) & (outputs[None, :] < N)
        tl.store(Out + lines * N + outputs[None, :], result.to(Out.dtype.element_ty), mask=is_inside)
