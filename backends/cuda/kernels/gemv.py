"""Computes X Wᵀ + bias for a single row, where all the time goes into reading W.

So a launch also does the small steps around it, and each rounds where eager PyTorch would.
"""

import triton
import triton.language as tl


# Returns the dequantized tile of W for the COUNT `outputs` and the SIZE inputs from `start`.
# Each run of STEP inputs shares one scale.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_weights(  # type: ignore[no-untyped-def]
    W, Scales, Zeros, outputs, exists, start,
    K: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    W += outputs[:, None] * OUTPUT_STRIDE
    if BITS == 4:
        pairs = (tl.multiple_of(start // 2, SIZE // 2) + tl.arange(0, SIZE // 2))[None, :]
        packed = tl.load(W + pairs, mask=exists[:, None] & (pairs < (K + 1) // 2), other=0).to(tl.int32)
        tile = tl.reshape(tl.join(packed & 15, packed >> 4), [COUNT, SIZE]) - 8
    else:
        inputs = (start + tl.arange(0, SIZE))[None, :]
        tile = tl.load(W + inputs.to(tl.int64) * INPUT_STRIDE, mask=exists[:, None] & (inputs < K), other=0)
    if GROUPS > 0:
        groups = (start + tl.arange(0, SIZE // STEP) * STEP)[None, :] // GROUP
        places, has_scale = outputs[:, None] * GROUPS + groups, exists[:, None] & (groups < GROUPS)
        steps = tl.reshape(tile.to(tl.float32), [COUNT, SIZE // STEP, STEP])
        if Zeros is not None:
            steps -= tl.load(Zeros + places, mask=has_scale, other=0.0)[:, :, None]
        tile = tl.reshape(
            steps * tl.load(Scales + places, mask=has_scale, other=0.0)[:, :, None], [COUNT, SIZE]
        )
    return tile


# Returns the mean of (X - center) to the POWER, which is 1 or 2.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_moment(X, center, K: tl.constexpr, SIZE: tl.constexpr, POWER: tl.constexpr):  # type: ignore[no-untyped-def]
    terms = tl.zeros([SIZE], tl.float32)
    for start in range(0, K, SIZE):
        inputs = start + tl.arange(0, SIZE)
        row = tl.load(X + inputs, mask=inputs < K, other=0.0).to(tl.float32) - center
        terms += tl.where(inputs < K, row * row if POWER == 2 else row, 0.0)
    return tl.sum(terms, 0) / K


# Returns the `inputs` of the row after its norm, as float32, with zeros past its end.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_normalized(  # type: ignore[no-untyped-def]
    X, Gain, Shift, inputs, center, factor,
    K: tl.constexpr, GAIN_OFFSET: tl.constexpr, ROUNDS_BEFORE_GAIN: tl.constexpr,
):  # fmt: skip
    dtype = X.dtype.element_ty
    row = (tl.load(X + inputs, mask=inputs < K, other=0.0).to(tl.float32) - center) * factor
    if ROUNDS_BEFORE_GAIN:
        row = row.to(dtype).to(tl.float32)
    if Gain is not None:
        row *= tl.load(Gain + inputs, mask=inputs < K, other=0.0).to(tl.float32) + GAIN_OFFSET
    if Shift is not None:
        row += tl.load(Shift + inputs, mask=inputs < K, other=0.0).to(tl.float32)
    return tl.where(inputs < K, row.to(dtype).to(tl.float32), 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def ptekit_activated(x, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y, and the first factor is twice the root of 2 / pi.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return x


# Applies up to three weights to one row, which it first normalizes if EPS is not None.
# Without IS_GATED, each weight has blocks and an output of its own. With it, a block multiplies the activated
# sums of the first weight by those of the second. Only a single weight takes a residual.
@triton.jit  # type: ignore[untyped-decorator]
def ptekit_row_product(  # type: ignore[no-untyped-def]
    X, Gain, Shift, Residual,
    W0, Scales0, Zeros0, Bias0, Out0, W1, Scales1, Zeros1, Bias1, Out1, W2, Scales2, Zeros2, Bias2, Out2,
    WEIGHTS: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    EPS: tl.constexpr, CENTERS: tl.constexpr, GAIN_OFFSET: tl.constexpr, ROUNDS_BEFORE_GAIN: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEP: tl.constexpr, PROBLEM_ID: tl.constexpr,
):  # fmt: skip
    dtype = X.dtype.element_ty
    center = ptekit_moment(X, 0.0, K, BLOCK_K, 1) if CENTERS else 0.0
    factor = 1.0 if EPS is None else tl.rsqrt(ptekit_moment(X, center, K, BLOCK_K, 2) + EPS)
    # This counts from the first block of the weight in hand.
    block = tl.program_id(0).to(tl.int64)
    gate = tl.zeros([BLOCK_N], tl.float32)
    for index in tl.static_range(WEIGHTS):
        blocks = tl.cdiv((N0, N1, N2)[index], BLOCK_N)
        if (block >= 0) & (block < blocks):
            outputs = block * BLOCK_N + tl.arange(0, BLOCK_N)
            exists = outputs < (N0, N1, N2)[index]
            terms = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
            for start in range(0, K, BLOCK_K):
                row = ptekit_normalized(
                    X, Gain, Shift, start + tl.arange(0, BLOCK_K), center, factor,
                    K, GAIN_OFFSET, ROUNDS_BEFORE_GAIN,
                )  # fmt: skip
                tile = ptekit_weights(
                    (W0, W1, W2)[index], (Scales0, Scales1, Scales2)[index], (Zeros0, Zeros1, Zeros2)[index],
                    outputs, exists, start,
                    K, OUTPUT_STRIDE, INPUT_STRIDE, BITS, GROUP, GROUPS, BLOCK_N, BLOCK_K, STEP,
                )  # fmt: skip
                terms += tile.to(dtype).to(tl.float32) * row[None, :]
            sums = tl.sum(terms, 1)
            if (Bias0, Bias1, Bias2)[index] is not None:
                sums += tl.load((Bias0, Bias1, Bias2)[index] + outputs, mask=exists, other=0.0).to(tl.float32)
            sums = sums.to(dtype).to(tl.float32)
            if index == 0:
                sums = ptekit_activated(sums, ACTIVATION).to(dtype).to(tl.float32)
            if Residual is not None:
                sums += tl.load(Residual + outputs, mask=exists, other=0.0).to(tl.float32)
            if not IS_GATED:
                tl.store((Out0, Out1, Out2)[index] + outputs, sums.to(dtype), mask=exists)
            elif index == 0:
                gate = sums
            else:
                tl.store(Out0 + outputs, (gate * sums).to(dtype), mask=exists)
        if not IS_GATED:
            block -= blocks
