"""A decoder's cache, attention over it, and its rotary embedding."""

import math
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, State, Tensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import ATTENTION
from ptekit.backends.vulkan.kernels.movement import SLICE
from ptekit.backends.vulkan.kernels.state import CAUSAL, READ_CACHE, ROTARY, UPDATE_CACHE, score_bytes
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract, unary
from ptekit.backends.vulkan.ops.attention import batched_product, has_kernel
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import counting
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import broadcast, take, transpose, view
from ptekit.backends.vulkan.ops.reduction import softmax
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.writing import index_copy
from ptekit.exir_ext.decoder_operators import attend, rotate, rows_at, write_rows
from ptekit.exir_ext.graph.operators import arguments, aten_op, first_input
from ptekit.exir_ext.graph.sizes import Size, bound
from ptekit.exir_ext.verdict import Condition, Refusal

_GIVEN_POSITION = Condition("its position must be an input")
_ONLY_ATTENDED = Condition("its cache must be a buffer that only attention reads")
_FITS = Condition("it is too large for the target")
# Beside this, every real score vanishes. Times any distance, it is still finite.
_HIDDEN = -1e30


def _start(graph: Builder, node: Node, position: Operand, count: Size, length: int) -> Size:
    """Of `count` rows among `length`."""
    if arguments(node)["position"].op != "placeholder" or not isinstance(position, Tensor):
        raise Refusal(_GIVEN_POSITION.reason)
    _FITS.require(bound(count) <= length)
    return graph.read_size(position, length - bound(count))


@lowers(rows_at, given=[_GIVEN_POSITION, _FITS])
def look_up_rows(graph: Builder, table: Operand, position: Operand, count: Size, *, node: Node) -> Operand:
    start = _start(graph, node, position, count, table.bounds[0])
    return take(graph, table, 0, start, graph.worked_out(start + count))


@lowers(rotate, given=[_FITS])
def turn(graph: Builder, query: Operand, key: Operand, cos: Operand, sin: Operand) -> list[Operand]:
    """The kernel finds its own rows in the tables."""
    tables: list[Any] = [cos, sin, 0]
    one, other = graph.source(cos, SLICE), graph.source(sin, SLICE)
    if one and other and one | {"x": other["x"]} == other and (one["axis"], one["step"]) == (0, 1):
        tables = [one["x"], other["x"], one["start"]]
    args = KERNELS[ROTARY].bind(transpose(graph, query, 1, 2), transpose(graph, key, 1, 2), *tables)
    turned = graph.call_for_all(ROTARY, *args.values())
    _FITS.require(KERNELS[ROTARY].fits(args, turned, graph.target))
    return [transpose(graph, x, 1, 2) for x in turned]


def is_cache(buffer: Node) -> bool:
    """Whether one call writes its rows, and nothing but attention sees them."""
    writer = next(iter(buffer.users), None)
    if (
        buffer.op != "placeholder"
        or writer is None
        or (len(buffer.users), aten_op(writer)) != (1, write_rows)
    ):
        return False
    return first_input(writer) is buffer and all(
        aten_op(reader) is attend or reader.op == "output" for reader in writer.users
    )


@lowers(write_rows, given=[_GIVEN_POSITION, _ONLY_ATTENDED, _FITS])
def write(graph: Builder, cache: Operand, rows: Operand, position: Operand, *, node: Node) -> Operand:
    _ONLY_ATTENDED.require(is_cache(first_input(node)))
    start = _start(graph, node, position, rows.shape[1], cache.bounds[1])
    if not isinstance(cache, State):
        places = take(
            graph, counting(graph, cache.shape[1]), 0, start, graph.worked_out(start + rows.shape[1])
        )
        return index_copy(graph, cache, 1, places, rows)
    _FITS.require(4 * math.prod(cache.bounds) <= graph.target.buffer_bytes)
    graph.update(UPDATE_CACHE, rows, cache, start)
    return cache


@lowers(attend, given=[_GIVEN_POSITION, _FITS])
def attend_to_cache(
    graph: Builder,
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
    *,
    node: Node,
) -> Operand:
    _, rows, heads, size = query.shape
    start = _start(graph, node, position, count, keys.bounds[1])
    is_plain = (is_causal or rows == 1) and not (window or cap or bias) and keys.shape == values.shape
    if is_plain and score_bytes(query, keys) < graph.target.buffer_bytes:
        excess = scale * bound(size) ** 0.5
        query = query if math.isclose(excess, 1, rel_tol=1e-7) else multiply(graph, query, excess)
        last = start if is_causal else graph.worked_out(start + count - 1)
        return graph.call(READ_CACHE, query, keys, values, last, *CAUSAL.values())

    # Rows that were never written may hold NaN, so they are cut off, and not merely masked.
    first = graph.worked_out(_at_least_zero(start - (window - 1), keys.bounds[1])) if window else 0
    end, shared = graph.worked_out(start + count), keys.shape[2]
    keys, values = (transpose(graph, take(graph, x, 1, first, end), 1, 2) for x in (keys, values))
    # The queries that share a head of keys become more rows of that head.
    query = view(graph, transpose(graph, query, 1, 2), (1, shared, heads // shared * rows, size))
    mask = None
    if is_causal:
        layout = (start - first, rows, end - first, bound(heads), bound(shared), window, bias)
        mask = graph.shared(layout, lambda: _mask(graph, *layout))
    if not cap and has_kernel(graph, query, keys, values):
        mixed: Operand = graph.call(ATTENTION, query, keys, values, mask, scale)
    else:
        scores = batched_product(
            graph, multiply(graph, query, scale / (cap or 1)), transpose(graph, keys, 2, 3)
        )
        scores = multiply(graph, unary(graph, "aten.tanh.default", scores), cap) if cap else scores
        weights = softmax(graph, add(graph, scores, mask) if mask else scores, -1, None)
        mixed = batched_product(graph, weights, values)
    return transpose(graph, view(graph, mixed, (1, heads, rows, values.shape[3])), 1, 2)


def _at_least_zero(size: Size, limit: int) -> Size:
    """For one within ±limit. The runtime has no maximum of sizes."""
    return size * (size // limit + 1)


def _mask(
    graph: Builder,
    start: Size,
    rows: Size,
    columns: Size,
    heads: int,
    shared: int,
    window: int,
    bias: Operand | None,
) -> Operand:
    """What is added to the scores, where the first query belongs to column `start`."""
    graph.keep_in_float32("it counts places")
    numbers = counting(graph, bound(columns), dtype=torch.float32)
    own = take(graph, numbers, 0, graph.worked_out(start), graph.worked_out(start + rows))
    distances = subtract(graph, view(graph, own, (rows, 1)), take(graph, numbers, 0, 0, columns))
    within = unary(graph, "aten.clamp.default", distances, 0, (window or bound(columns)) - 1)
    mask = multiply(graph, unary(graph, "aten.abs.default", subtract(graph, distances, within)), _HIDDEN)
    if bias is None:
        return view(
            graph,
            broadcast(graph, mask, (heads // shared, rows, columns)),
            (1, 1, heads // shared * rows, columns),
        )
    by_distance = view(
        graph, index_select(graph, bias, 1, graph.cast(within, torch.int32)), (heads, rows, columns)
    )
    return view(graph, add(graph, by_distance, mask), (1, shared, heads // shared * rows, columns))
