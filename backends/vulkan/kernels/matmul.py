"""Matmul and attention kernels."""

import math
from dataclasses import replace

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import ceil_div, stored_elements
from ptekit.backends.vulkan.kernels.kernel import (
    Padding,
    Precision,
    buffer_for_sums,
    kernel,
    needs_to_pack,
    require_no_fault,
    variant_labels,
)
from ptekit.backends.vulkan.kernels.parameter import NUMBER, TENSOR, WEIGHT, WEIGHT_OR_FP16, optional
from ptekit.backends.vulkan.target import Needs, Quirk, needs_to_store
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, bound, product
from ptekit.exir_ext.verdict import require

LINEAR = "aten.linear.default"
ATTENTION = "et_vk.sdpa.default"

# A thread of `linear` computes as many rows as leave this many threads.
_FEWEST_THREADS = 4096
# The runtime uses cooperative matrices if the rows, columns and inner size are multiples of these.
_COOPERATIVE_TILE = (64, 64, 32)
# Attention on buffers sums its values in their own dtype. In fp16 that is off by about 1e-2 over this many
# keys, which are a window of 4,096 and a chunk. Longer sums round more and more of their terms away.
_MOST_KEYS_IN_FP16 = 4096 + 128


def linear_takes(x: Operand) -> bool:
    """Says whether `linear` is right on an input of this shape.

    The shader covers three axes. A fourth of size 1 is harmless, until a resize drops it.
    """
    return x.rank in (2, 3) or (x.rank == 4 and x.shape[0] == 1 and x.is_static)


def has_wide_groups(shape: Shape, outputs: int) -> bool:
    """Says whether `linear` gets work groups of 16x4 on an input of this shape, at every dynamic size."""
    batch = product(shape[:-2])
    rows = bound(shape[-2])
    texels_per_row = ceil_div(outputs, 4)
    rows_per_thread = 1
    if isinstance(batch, int) and isinstance(shape[-2], int):
        for candidate in (4, 2):
            if texels_per_row * ceil_div(rows, candidate) * batch >= _FEWEST_THREADS:
                rows_per_thread = candidate
                break
    return texels_per_row >= 6 and ceil_div(rows, rows_per_thread) < 6


def _matmul_needs(left: Operand, result: Tensor, layout: Layout) -> Needs:
    """Returns what a matmul's dispatch needs. Each matrix of a batch has work groups of its own."""
    tiles = zip((*result.bounds, left.bounds[-1]), _COOPERATIVE_TILE, strict=False)
    is_cooperative = (
        layout is Layout.BUFFER and result.rank == 2 and not any(size % tile for size, tile in tiles)
    )
    return Needs(
        work_groups=math.prod(result.bounds[:-2]),
        harmed_by=frozenset([Quirk.HALF_PRODUCTS] if is_cooperative else []),
    )


def _linear_needs(x: Operand, weight: Weight, result: Tensor, written: Layout, **_: object) -> list[Needs]:
    """Returns what a linear layer's dispatch and its packed weight need.

    The weight is padded to blocks of 4x4, and goes into a buffer if it is too large for a 2D texture. A
    shader reads that buffer as its own dtype, so the fp16 weight of a float32 layer must fit the texture.
    """
    blocks = math.prod(ceil_div(size, 4) for size in weight.shape)
    extent = 0
    if weight.dtype != x.dtype:
        extent = max(4 * ceil_div(weight.shape[0], 4), ceil_div(weight.shape[1], 4))
    stored = Needs(weight_texture_extent=extent, buffer_bytes=16 * blocks * weight.dtype.itemsize)
    return [_matmul_needs(x, result, written), stored, needs_to_pack(weight)]


@kernel(
    aten.linear.default,
    {"x": TENSOR, "weight": WEIGHT_OR_FP16, "bias": optional(WEIGHT)},
    layouts=lambda x, **_: (Layout.WIDTH, *buffer_for_sums(x)),
    padding=Padding.FINITE,
    reads_padding_of="x",
    is_compute_bound=True,
    precision=Precision.RESCALES,
    needs=_linear_needs,
    work=lambda x, **_: x.bounds[-1],
    variant=lambda x, **_: variant_labels(batches_of_batches=x.size(-4) != 1),
)
def linear(x: Operand, weight: Weight, bias: Weight | None) -> Shape:
    require_no_fault(linear_takes(x), f"linear gives wrong numbers on shape {x.bounds}")
    require(weight.rank == 2 and weight.shape[1] == x.bounds[-1], "the weight does not match the input")
    require(bias is None or bias.shape == weight.shape[:1], "the bias does not match the weight")
    return (*x.shape[:-1], weight.shape[0])


@kernel(
    [aten.mm.default, aten.bmm.default],
    {"left": TENSOR, "right": TENSOR},
    layouts=lambda left, **_: (Layout.WIDTH, *buffer_for_sums(left)),
    padding=Padding.AS_FINITE_AS_INPUTS,
    reads_padding_of="left",
    precision=Precision.RESCALES,
    needs=lambda left, result, written, **_: [_matmul_needs(left, result, written)],
    work=lambda left, **_: left.bounds[-1],
)
def matmul(left: Operand, right: Operand) -> Shape:
    require(
        left.rank == right.rank and left.rank in (2, 3),
        "a matmul takes two matrices, or two batches of them",
    )
    require((*left.bounds[:-2], left.bounds[-1]) == right.bounds[:-1], "the matrices do not match")
    return (*left.shape[:-1], right.shape[-1])


def attention_takes(query: Operand, key: Operand, value: Operand) -> bool:
    """Says whether the attention kernel supports these shapes.

    Its shaders read whole texels of each head, and give the result the query's shape.
    """
    head_size = query.size(-1)
    return (
        query.rank == 4
        and key.shape == value.shape == (*query.shape[:2], key.size(-2), head_size)
        and isinstance(head_size, int)
        and head_size % 4 == 0
    )


def _scores(query: Operand, key: Operand) -> Tensor:
    return Tensor((*query.shape[:-1], key.size(-2)))


def _attention_scratch(query: Operand, key: Operand, **_: object) -> int:
    """Returns the bytes of the scores, which are always float32, and of their softmax."""
    return stored_elements(_scores(query, key), Layout.WIDTH) * (4 + query.dtype.itemsize)


def precision_over_keys(count: int) -> Precision:
    """Returns the precision class of attention on buffers over this many keys."""
    return Precision.RESCALES if count <= _MOST_KEYS_IN_FP16 else Precision.FLOAT32


def attention_takes_buffers(key: Operand, bias: Operand | None) -> bool:
    """Says whether attention may run on buffers, where each row of the bias and the scores is whole texels.

    That holds at every size for a bias whose width is rounded up, as that of a KV cache's mask is.
    """
    if not isinstance(bias, Tensor) or key.bounds[-2] % 4:
        return False
    width = bias.shape[-1]
    is_rounded_up = width != key.shape[-2] and width // 4 * 4 == width
    # A graph that is read from a file has its layouts, and only the bounds of its sizes.
    return is_rounded_up or bias.layout is Layout.BUFFER


def _attention_layouts(key: Operand, bias: Operand | None, **_: object) -> list[Layout]:
    return [Layout.WIDTH, Layout.BUFFER] if attention_takes_buffers(key, bias) else [Layout.WIDTH]


def _attention_precision(key: Operand, bias: Operand | None, **_: object) -> Precision:
    return precision_over_keys(key.bounds[-2]) if attention_takes_buffers(key, bias) else Precision.RESCALES


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, scale: float
) -> torch.Tensor:
    scores = query @ key.mT * scale
    if bias is not None:
        scores = scores + bias[..., : scores.shape[-2], : scores.shape[-1]]
    return scores.softmax(-1) @ value


@kernel(
    ATTENTION,
    {
        **dict.fromkeys(("query", "key", "value"), TENSOR),
        # The bias is added to the scores after they are scaled. Spare rows and columns are not read.
        "bias": replace(optional(TENSOR), keeps_its_scale=True),
        "scale": NUMBER,
    },
    reference=_attend,
    layouts=_attention_layouts,
    padding=Padding.FINITE,
    precision=_attention_precision,
    needs=lambda query, key, written, **_: [needs_to_store(_scores(query, key), written)],
    scratch=_attention_scratch,
    dispatches=lambda **_: 3,
    work=lambda key, **_: 2 * bound(key.size(-2)),
    variant=lambda query, **_: variant_labels(heads_that_split_texels=bound(query.size(-1)) % 4),
)
def attention(query: Operand, key: Operand, value: Operand, bias: Operand | None, **_: float) -> Shape:
    require(
        bias is None or (bias.rank == 4 and bias.bounds[-1] == key.bounds[-2]),
        "the mask must have four axes, and a column for each key",
    )
    require(
        key.bounds == value.bounds and query.rank == 4 and query.bounds[-1] % 4 == 0,
        "the heads do not suit the shader",
    )
    return query.shape
