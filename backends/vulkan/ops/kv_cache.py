"""A decoder's KV cache, attention over it, and its rotary embedding."""

import math
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, State, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.kv_cache import CAUSAL, READ_CACHE, ROTARY, UPDATE_CACHE, score_bytes
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, attention_takes
from ptekit.backends.vulkan.kernels.movement import SLICE
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, unary
from ptekit.backends.vulkan.ops.assignment import index_copy
from ptekit.backends.vulkan.ops.attention import batched_matmul, has_kernel
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.causal_mask import CausalMask
from ptekit.backends.vulkan.ops.creation import iota
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.movement import broadcast, cat, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import softmax
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.decoder_operators import attend, rotary_rows, rotate, rows_at, write_rows
from ptekit.exir_ext.graph.operators import arguments, aten_op, first_input
from ptekit.exir_ext.graph.sizes import Size, bound
from ptekit.exir_ext.verdict import Condition, Refusal

_GIVEN_POSITION = Condition("its position must be an input")
_ONLY_ATTENDED = Condition("its cache must be a buffer that only attention reads")
_CONSTANT_BIAS = Condition("its bias must be a constant")
_FITS = Condition("it is too large for the target")
# This is 2π to 8 bits, so its product with a number of turns is exact.
_ROUGH_TURN = 6.28125


def _start_position(builder: Builder, node: Node, position: Operand, count: Size, length: int) -> Size:
    """Reads the position input as the start of `count` rows in an axis of `length`."""
    if arguments(node)["position"].op != "placeholder" or not isinstance(position, Tensor):
        raise Refusal(_GIVEN_POSITION.reason)
    _FITS.require(bound(count) <= length)
    return builder.read_size(position, length - bound(count))


@lowers(rows_at, given=[_GIVEN_POSITION, _FITS])
def look_up_rows(builder: Builder, table: Operand, position: Operand, count: Size, *, node: Node) -> Operand:
    start = _start_position(builder, node, position, count, table.bounds[0])
    return take(builder, table, 0, start, builder.materialize_size(start + count))


@lowers(rotary_rows, given=[_GIVEN_POSITION, _FITS])
def compute_rotary_rows(
    builder: Builder, frequencies: Operand, position: Operand, count: Size, *, node: Node
) -> list[Operand]:
    """Takes whole turns off the angles first, since Vulkan bounds a sine's error only within ±π."""
    builder.keep_in_float32("its angles are as large as the positions")
    length = frequencies.bounds[0]
    start = _start_position(builder, node, position, count, length)
    end = builder.materialize_size(start + count)
    positions = take(builder, iota(builder, length, dtype=torch.float32), 0, start, end)
    last_row = take(builder, frequencies, 0, builder.materialize_size(end - 1), end)
    angles = Formula(builder, view(builder, positions, (count, 1))) * last_row
    turns = (angles * (1 / math.tau) + 0.5).floor()
    reduced = angles - turns * _ROUGH_TURN - turns * (math.tau - _ROUGH_TURN)
    return [unary(builder, f"aten.{name}.default", reduced.value) for name in ("cos", "sin")]


@lowers(rotate, given=[_FITS])
def rotary_embedding(
    builder: Builder, query: Operand, key: Operand, cos: Operand, sin: Operand
) -> list[Operand]:
    """Lowers the rotation. The kernel slices the tables itself, so a slice before it is bypassed."""
    tables: list[Any] = [cos, sin, 0]
    cos_slice = builder.producer_args(cos, SLICE)
    sin_slice = builder.producer_args(sin, SLICE)
    if cos_slice and sin_slice:
        are_alike = all(cos_slice[name] == sin_slice[name] for name in ("axis", "start", "end", "step"))
        if are_alike and cos_slice["axis"] == 0 and cos_slice["step"] == 1:
            tables = [cos_slice["x"], sin_slice["x"], cos_slice["start"]]
    args = KERNELS[ROTARY].bind(transpose(builder, query, 1, 2), transpose(builder, key, 1, 2), *tables)
    rotated = builder.call_for_all(ROTARY, *args.values())
    _FITS.require(KERNELS[ROTARY].fits(args, rotated, builder.target))
    return [transpose(builder, x, 1, 2) for x in rotated]


def is_cache(buffer: Node) -> bool:
    """Says whether a buffer is a KV cache: one call writes its rows, and only attention reads them."""
    if buffer.op != "placeholder" or len(buffer.users) != 1:
        return False
    (writer,) = buffer.users
    if aten_op(writer) is not write_rows or first_input(writer) is not buffer:
        return False
    return all(aten_op(user) is attend or user.op == "output" for user in writer.users)


@lowers(write_rows, given=[_GIVEN_POSITION, _ONLY_ATTENDED, _FITS])
def write_to_cache(
    builder: Builder, cache: Operand, rows: Operand, position: Operand, *, node: Node
) -> Operand:
    _ONLY_ATTENDED.require(is_cache(first_input(node)))
    start = _start_position(builder, node, position, rows.shape[1], cache.bounds[1])
    if not isinstance(cache, State):
        all_positions = iota(builder, cache.shape[1])
        positions = take(builder, all_positions, 0, start, builder.materialize_size(start + rows.shape[1]))
        return index_copy(builder, cache, 1, positions, rows)
    _FITS.require(4 * math.prod(cache.bounds) <= builder.target.buffer_bytes)
    builder.update(UPDATE_CACHE, rows, cache, start)
    return cache


@lowers(attend, given=[_GIVEN_POSITION, _CONSTANT_BIAS, _FITS])
def attend_to_cache(
    builder: Builder,
    query: Operand,
    keys: Operand,
    values: Operand,
    position: Operand,
    count: Size,
    is_causal: bool,
    scale: float,
    window: int,
    cap: float,
    bias: Operand | None,
    sinks: Operand | None,
    *,
    node: Node,
) -> Operand:
    _, rows, heads, head_size = query.shape
    start = _start_position(builder, node, position, count, keys.bounds[1])
    is_plain = (
        (is_causal or rows == 1) and not (window or cap or bias or sinks) and keys.shape == values.shape
    )
    if is_plain and score_bytes(query, keys) < builder.target.buffer_bytes:
        # The kernel always scales by 1 / sqrt(head size), so the query takes the rest of the scale.
        extra_scale = scale * bound(head_size) ** 0.5
        if not math.isclose(extra_scale, 1, rel_tol=1e-7):
            query = multiply(builder, query, extra_scale)
        last = start if is_causal else builder.materialize_size(start + count - 1)
        return builder.call(READ_CACHE, query, keys, values, last, *CAUSAL.values())

    if not isinstance(bias, Weight | None):
        raise Refusal(_CONSTANT_BIAS.reason)
    context, kv_heads = keys.bounds[1:3]
    mask = CausalMask(bound(rows), bound(heads), kv_heads, min(window or context, context), bias)
    # Rows that were never written may hold NaN, so they are cut off, and not merely masked.
    first: Size = 0
    if window:
        first = builder.materialize_size(_at_least_zero(start - mask.earlier_keys, limit=context + 4))
    end = builder.materialize_size(start + count)
    keys, values = (transpose(builder, take(builder, x, 1, first, end), 1, 2) for x in (keys, values))

    # The queries that share a head of keys become more rows of that head.
    group = heads // kv_heads
    query = transpose(builder, view(builder, query, (1, rows, kv_heads, group * head_size)), 1, 2)
    query = view(builder, query, (1, kv_heads, rows * group, head_size))
    if sinks:
        sinks = broadcast(builder, view(builder, sinks, (1, kv_heads, 1, group)), (1, kv_heads, rows, group))
        sinks = view(builder, sinks, (1, kv_heads, rows * group, 1))
    attended = _attend_with_mask(
        builder, query, keys, values, mask if is_causal else None, start - first, scale, cap, sinks
    )
    attended = transpose(builder, view(builder, attended, (1, kv_heads, rows, group * values.shape[3])), 1, 2)
    return view(builder, attended, (1, rows, heads, values.shape[3]))


def _attend_with_mask(
    builder: Builder,
    query: Operand,
    keys: Operand,
    values: Operand,
    mask: CausalMask | None,
    earlier_keys: Size,
    scale: float,
    cap: float,
    sinks: Operand | None,
) -> Operand:
    """Computes general attention. `earlier_keys` of the keys come before the first query's own."""
    # Layers share their mask, but a float32 one would keep all of them in float32.
    is_float32 = not builder.graph.float32_reasons.keys().isdisjoint(builder.debug_handles)

    def mask_of_width(width: Size) -> Operand | None:
        if mask is None:
            return None
        key = (mask, earlier_keys, width, is_float32)
        return builder.shared(key, lambda: mask.columns(builder, earlier_keys, width))

    length = keys.shape[2]
    if not (cap or sinks) and attention_takes(query, keys, values):
        # With rows of whole texels, the kernel can work on buffers, which is what the cache is.
        if mask and bound(length) % 4 == 0:
            return builder.call(ATTENTION, query, keys, values, mask_of_width((length + 3) // 4 * 4), scale)
        if has_kernel(builder, query, keys, values):
            return builder.call(ATTENTION, query, keys, values, mask_of_width(length), scale)
    scaled_query = multiply(builder, query, scale / (cap or 1))
    scores = batched_matmul(builder, scaled_query, transpose(builder, keys, 2, 3))
    if cap:
        scores = multiply(builder, unary(builder, "aten.tanh.default", scores), cap)
    if added := mask_of_width(length):
        scores = add(builder, scores, take(builder, added, 2, 0, builder.materialize_size(query.shape[2])))
    if sinks is None:
        return batched_matmul(builder, softmax(builder, scores, -1, None), values)
    end = builder.materialize_size(length + 1)
    scores = cat(builder, [sinks, scores], 3, dtype=torch.float32, shape=(*scores.shape[:3], end))
    return batched_matmul(builder, take(builder, softmax(builder, scores, -1, None), 3, 1, end), values)


def _at_least_zero(size: Size, limit: int) -> Size:
    """Returns max(size, 0) for a size within ±limit. The runtime has no maximum of sizes."""
    return size * (size // limit + 1)
