"""Multiplies each row by the weight of its own expert, and reads no expert that has no row."""

import triton
import triton.language as tl

from ptekit.backends.cuda.kernels.gemv import ptekit_weights


# A pair is a token and one of its experts. W has N rows for each expert, and SHARING pairs share a row of X.
# With one token, a block computes ROW_N outputs of one pair. With more, it computes BLOCK_N outputs for all
# the pairs of one expert, BLOCK_M of them at a time.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_expert_product(  # type: ignore[no-untyped-def]
    X, W, Scales, Zeros, Chosen, Out, pairs,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, SHARING: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    ROW_N: tl.constexpr, ROW_K: tl.constexpr, ROW_STEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_STEP: tl.constexpr,
    SCAN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    if pairs == CHOICES:
        pair = block // tl.cdiv(N, ROW_N)
        if pair < CHOICES:
            own = block % tl.cdiv(N, ROW_N) * ROW_N + tl.arange(0, ROW_N)
            own_rows = tl.load(Chosen + pair).to(tl.int64) * N + own
            terms = tl.zeros([ROW_N, ROW_K], tl.float32)
            for start in range(0, K, ROW_K):
                inputs = start + tl.arange(0, ROW_K)
                row = tl.load(X + pair // SHARING * K + inputs, mask=inputs < K, other=0.0)
                strip = ptekit_weights(
                    W, Scales, Zeros, own_rows, own < N, start,
                    K, OUTPUT_STRIDE, INPUT_STRIDE, BITS, GROUP, GROUPS, ROW_N, ROW_K, ROW_STEP,
                )  # fmt: skip
                terms += strip.to(row.dtype).to(tl.float32) * row.to(tl.float32)[None, :]
            tl.store(Out + pair * N + own, tl.sum(terms, 1).to(Out.dtype.element_ty), mask=own < N)
    elif block < EXPERTS * tl.cdiv(N, BLOCK_N):
        expert = block // tl.cdiv(N, BLOCK_N)
        outputs = block % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
        count = tl.zeros([], tl.int32)
        for offset in range(0, pairs, SCAN):
            counted = offset + tl.arange(0, SCAN)
            experts = tl.load(Chosen + counted, mask=counted < pairs, other=-1)
            count += tl.sum((experts == expert).to(tl.int32))
        for first in range(0, count, BLOCK_M):
            # Its pair of rank r follows all those up to which it has been chosen at most r times.
            ranks = first + tl.arange(0, BLOCK_M)
            found = tl.zeros([BLOCK_M], tl.int32)
            seen = tl.zeros([], tl.int32)
            for scan in range(0, pairs, SCAN):
                places = scan + tl.arange(0, SCAN)
                is_own = (tl.load(Chosen + places, mask=places < pairs, other=-1) == expert).to(tl.int32)
                so_far = seen + tl.cumsum(is_own, 0)
                found += tl.sum((so_far[None, :] <= ranks[:, None]).to(tl.int32), 1)
                seen += tl.sum(is_own)
            lines = found.to(tl.int64)[:, None]
            exists = ranks[:, None] < count
            result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for start in tl.range(0, K, BLOCK_K, num_stages=2):
                columns = (start + tl.arange(0, BLOCK_K))[None, :]
                x = tl.load(X + lines // SHARING * K + columns, mask=exists & (columns < K), other=0.0)
                tile = ptekit_weights(
                    W, Scales, Zeros, expert * N + outputs, outputs < N, start,
                    K, OUTPUT_STRIDE, INPUT_STRIDE, BITS, GROUP, GROUPS, BLOCK_N, BLOCK_K, BLOCK_STEP,
                )  # fmt: skip
                result = tl.dot(x, tl.trans(tile.to(x.dtype)), result, input_precision=PRECISION)
            is_inside = exists & (outputs[None, :] < N)
            tl.store(Out + lines * N + outputs[None, :], result.to(Out.dtype.element_ty), mask=is_inside)
