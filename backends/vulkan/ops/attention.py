"""Scaled dot-product attention."""

import math
from typing import TypeGuard

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, attention_takes
from ptekit.backends.vulkan.ops.arithmetic import add, divide, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE, as_tensor, iota
from ptekit.backends.vulkan.ops.logic import compare, where
from ptekit.backends.vulkan.ops.movement import broadcast, transpose, view, with_rank
from ptekit.backends.vulkan.ops.reduction import MAX, SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import Condition

_NO_DROPOUT = Condition("it has dropout")
_SAME_BATCH = Condition("its batch axes must not broadcast")

_LOWEST = torch.finfo(torch.float32).min


@lowers(aten.scaled_dot_product_attention.default, given=[_NO_DROPOUT, _SAME_BATCH, SHORT_RANGE])
def attention(
    builder: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
) -> Operand:
    _NO_DROPOUT.require(dropout == 0)
    head_size = query.shape[-1]
    if scale is None and isinstance(head_size, int):
        scale = head_size**-0.5
    elif scale is None:
        query = multiply(builder, query, unary(builder, "aten.rsqrt.default", as_tensor(builder, head_size)))
        scale = 1.0
    if has_groups:
        key, value = (_repeat_kv_heads(builder, x, query) for x in (key, value))
    _SAME_BATCH.require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2])
    rows = query.shape[-2]
    columns = key.shape[-2]
    if is_causal:
        mask = compare(builder, "ge", view(builder, iota(builder, rows), (rows, 1)), iota(builder, columns))

    bias = None if mask is None else _additive_mask(builder, mask)

    if builder.sensitivity.keeps_nans or not has_kernel(builder, query, key, value):
        scores = batched_matmul(builder, multiply(builder, query, scale), transpose(builder, key, -2, -1))
        weights = safe_softmax(builder, scores if bias is None else add(builder, scores, bias), -1)
        return batched_matmul(builder, weights, value)
    if bias is None:
        return builder.call(ATTENTION, query, key, value, None, scale)

    bias = with_rank(builder, bias, 4)
    bias = broadcast(builder, bias, (*bias.shape[:-1], columns))
    if is_causal or (_is_known(bias) and bias.read().amax(-1).isfinite().all()):
        return builder.call(ATTENTION, query, key, value, bias, scale)
    # The kernel gives NaN for a fully masked row, where PyTorch gives zeros. Layers with the same mask share
    # the calls that prepare it.
    sees_a_key = compare(builder, "gt", reduce(builder, MAX, bias, [-1]), -math.inf)
    safe_bias = where(builder, sees_a_key, bias, 0, dtype=torch.float32)
    attended = builder.call(ATTENTION, query, key, value, safe_bias, scale)
    return where(builder, sees_a_key, attended, 0, dtype=torch.float32)


def has_kernel(builder: Builder, query: Operand, key: Operand, value: Operand) -> bool:
    """Says whether the attention kernel can be used.

    A call can be split by head and by query, but not by key, so all of a head's keys must fit the target.
    """
    shapes = key.shape[-2:], key.shape[-2:-1]
    keys_fit = all(builder.target.holds(Tensor(shape), Layout.WIDTH) for shape in shapes)
    return keys_fit and attention_takes(query, key, value)


def _additive_mask(builder: Builder, mask: Operand) -> Operand | None:
    """Returns what a mask adds to the scores, or None if it adds nothing."""
    if _is_known(mask):
        if mask.dtype == torch.bool:
            mask = Weight.of(torch.where(mask.read(), 0, -math.inf))
        return mask if mask.read().any() else None
    return where(builder, mask, 0, -math.inf, dtype=torch.float32) if mask.dtype == torch.bool else mask


def _is_known(x: Operand) -> TypeGuard[Weight]:
    """Says whether `x` is a constant whose values can be read. A verdict sees only their shapes."""
    return isinstance(x, Weight) and x.is_known


@lowers(aten._safe_softmax.default)
def safe_softmax(builder: Builder, x: Operand, axis: int, *_: object) -> Operand:
    """Computes a softmax that gives zeros for a row of -inf.

    The exponentials of any other row sum to 1 or more, so clamping the sum changes only such a row.
    """
    largest = unary(builder, "aten.clamp.default", reduce(builder, MAX, x, [axis]), _LOWEST, math.inf)
    exponentials = unary(builder, "aten.exp.default", subtract(builder, x, largest))
    total = unary(builder, "aten.clamp.default", reduce(builder, SUM, exponentials, [axis]), 0.5, math.inf)
    return divide(builder, exponentials, total)


def batched_matmul(builder: Builder, left: Operand, right: Operand) -> Operand:
    batches = (view(builder, x, (product(x.shape[:-2]), *x.shape[-2:])) for x in (left, right))
    return view(builder, builder.call("aten.bmm.default", *batches), (*left.shape[:-1], right.shape[-1]))


def _repeat_kv_heads(builder: Builder, x: Operand, query: Operand) -> Operand:
    """Repeats each of x's heads for the group of queries that shares it."""
    *batch, heads, length, width = x.shape
    all_heads = product((*batch, heads))
    queries_per_head = query.shape[-3] // heads
    single = view(builder, x, (all_heads, 1, length, width))
    repeated = broadcast(builder, single, (all_heads, queries_per_head, length, width))
    return view(builder, repeated, (*batch, query.shape[-3], length, width))
