"""Scaled dot-product attention."""

import math
from typing import TypeGuard

import torch

from ptekit.backends.vulkan.ir import Layout, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, attention_takes
from ptekit.backends.vulkan.ops.arithmetic import add, divide, multiply, subtract, unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import SHORT_RANGE, as_tensor, counting
from ptekit.backends.vulkan.ops.logic import compare, where
from ptekit.backends.vulkan.ops.movement import broadcast, transpose, view, with_rank
from ptekit.backends.vulkan.ops.reduction import MAX, SUM, reduce
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import bound, product
from ptekit.exir_ext.verdict import Condition

_NO_DROPOUT = Condition("it has dropout")
_SAME_BATCH = Condition("its batch axes must not broadcast")

_LOWEST = torch.finfo(torch.float32).min


@lowers(aten.scaled_dot_product_attention.default, given=[_NO_DROPOUT, _SAME_BATCH, SHORT_RANGE])
def attention(
    graph: Builder,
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
    width = query.shape[-1]
    if scale is None and not isinstance(width, int):
        query, scale = (
            multiply(graph, query, unary(graph, "aten.rsqrt.default", as_tensor(graph, width))),
            1.0,
        )
    scale = bound(width) ** -0.5 if scale is None else scale
    if has_groups:
        key, value = (_per_query_head(graph, x, query) for x in (key, value))
    _SAME_BATCH.require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2])
    rows, columns = query.shape[-2], key.shape[-2]
    if is_causal:
        mask = compare(graph, "ge", view(graph, counting(graph, rows), (rows, 1)), counting(graph, columns))

    bias = None if mask is None else _additive(graph, mask)

    if graph.sensitivity.keeps_nans or not has_kernel(graph, query, key, value):
        scores = batched_product(graph, multiply(graph, query, scale), transpose(graph, key, -2, -1))
        weights = safe_softmax(graph, scores if bias is None else add(graph, scores, bias), -1)
        return batched_product(graph, weights, value)
    if bias is None:
        return graph.call(ATTENTION, query, key, value, None, scale)

    bias = with_rank(graph, bias, 4)
    bias = broadcast(graph, bias, (*bias.shape[:-1], columns))
    if is_causal or (_is_known(bias) and bias.read().amax(-1).isfinite().all()):
        return graph.call(ATTENTION, query, key, value, bias, scale)
    # The kernel makes NaN of a wholly masked row, where PyTorch gives zeros. Layers share this preparation.
    sees_a_key = compare(graph, "gt", reduce(graph, MAX, bias, [-1]), -math.inf)
    attended = graph.call(
        ATTENTION, query, key, value, where(graph, sees_a_key, bias, 0, dtype=torch.float32), scale
    )
    return where(graph, sees_a_key, attended, 0, dtype=torch.float32)


def has_kernel(graph: Builder, query: Operand, key: Operand, value: Operand) -> bool:
    """The kernel can be split by head and by query, but it reads all of a head's keys."""
    shapes = key.shape[-2:], key.shape[-2:-1]
    keys_fit = all(graph.target.holds(Tensor(shape), Layout.WIDTH) for shape in shapes)
    return keys_fit and attention_takes(query, key, value)


def _additive(graph: Builder, mask: Operand) -> Operand | None:
    """What a mask adds to the scores, if anything."""
    if _is_known(mask):
        if mask.dtype == torch.bool:
            mask = Weight.of(torch.where(mask.read(), 0, -math.inf))
        return mask if mask.read().any() else None
    return where(graph, mask, 0, -math.inf, dtype=torch.float32) if mask.dtype == torch.bool else mask


def _is_known(x: Operand) -> TypeGuard[Weight]:
    """A verdict sees only the shapes of constants."""
    return isinstance(x, Weight) and x.is_known


@lowers(aten._safe_softmax.default)
def safe_softmax(graph: Builder, x: Operand, axis: int, *_: object) -> Operand:
    """A row of -inf gives zeros. Any other sums to 1 or more before it is divided."""
    largest = unary(graph, "aten.clamp.default", reduce(graph, MAX, x, [axis]), _LOWEST, math.inf)
    powers = unary(graph, "aten.exp.default", subtract(graph, x, largest))
    return divide(
        graph, powers, unary(graph, "aten.clamp.default", reduce(graph, SUM, powers, [axis]), 0.5, math.inf)
    )


def batched_product(graph: Builder, left: Operand, right: Operand) -> Operand:
    batches = (view(graph, x, (product(x.shape[:-2]), *x.shape[-2:])) for x in (left, right))
    return view(graph, graph.call("aten.bmm.default", *batches), (*left.shape[:-1], right.shape[-1]))


def _per_query_head(graph: Builder, x: Operand, query: Operand) -> Operand:
    """Repeats each of x's heads for the group of queries that shares it."""
    *batch, heads, length, width = x.shape
    shared = product((*batch, heads))
    repeated = broadcast(
        graph, view(graph, x, (shared, 1, length, width)), (shared, query.shape[-3] // heads, length, width)
    )
    return view(graph, repeated, (*batch, query.shape[-3], length, width))
