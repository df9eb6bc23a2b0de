"""Other ways to compute what no cut makes small enough."""

from collections.abc import Callable
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import EMBEDDING, PAD
from ptekit.backends.vulkan.kernels.reduction import RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, floor, minimum, multiply, unary
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import broadcast
from ptekit.backends.vulkan.ops.reduction import MEAN, reduce
from ptekit.backends.vulkan.splitting.cut import total
from ptekit.backends.vulkan.splitting.pieces import Cutter, constant_like, joined, resized
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import require


def rows_in_a_piece(table: Weight, target: Target) -> int:
    """A power of two, which floats divide by exactly. It is all of them for a table that fits."""
    rows, width = table.shape
    if rows * width <= target.buffer_elements:
        return rows
    most = max(target.buffer_elements // width, 1)
    if table.dtype == torch.float16:
        # A linear layer that shares the table writes a texture. That is not worth countless pieces.
        most = min(most, max(4 * target.texture_extents[0], rows // 64))
    return 1 << most.bit_length() - 1


def _look_up_in_pieces(graph: Cutter, table: Weight, indices: Operand, *settings: Any) -> Operand:
    """Every piece is read at the index's place within a piece, and all but one are multiplied by zero."""
    rows, step = table.shape[0], rows_in_a_piece(table, graph.target)
    # Zero times infinity is no zero.
    if step == rows or (table.is_known and not torch.stack(table.read().aminmax()).isfinite().all()):
        return graph.emit(EMBEDDING, table, indices, *settings)
    require(rows <= 2**24, "its table has more rows than a float can count")
    numbers = graph.cast(indices, torch.float32)
    which = floor(graph, multiply(graph, numbers, 1 / step))
    within, which = (graph.cast(x, torch.int32) for x in (add(graph, numbers, which, alpha=-step), which))
    starts, terms = range(0, rows, step), list[Operand]()
    for start, selector in zip(starts, torch.eye(len(starts), dtype=table.dtype), strict=True):
        piece = graph.cut(table, 0, start, min(start + step, rows))
        places = within if piece.shape[0] == step else minimum(graph, within, rows - start - 1)
        found = graph.call(EMBEDDING, piece, places, *settings)
        is_chosen = graph.call(EMBEDDING, Weight.of(selector[:, None].clone()), which, *settings)
        terms = [total(graph, [*terms, graph.call("aten.mul.Tensor", found, is_chosen)])]
    return terms[0]


def _pad_by_joining(graph: Cutter, x: Operand, amounts: list[int], value: float) -> Operand:
    filler = constant_like(x, value)
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        if before or after:
            first, stop = max(-before, 0), x.bounds[axis] + min(after, 0)
            left, right = (
                [broadcast(graph, filler, resized(x.shape, axis, count))] if count > 0 else []
                for count in (before, after)
            )
            x = joined(
                [*left, graph.cut(x, axis, first, stop, value), *right], axis, x.shape[axis] + before + after
            )
    return x


def _compose_rms_norm(graph: Cutter, x: Operand, weight: Weight, eps: float) -> Operand:
    mean_square = reduce(graph, MEAN, multiply(graph, x, x), [-1])
    return multiply(
        graph, multiply(graph, x, unary(graph, "aten.rsqrt.default", add(graph, mean_square, eps))), weight
    )


def _interpolate(graph: Cutter, x: Operand, sizes: list[int], align_corners: bool, _: None) -> Operand:
    """One axis at a time, from each place's two neighbours."""
    for axis, new in zip((2, 3), sizes, strict=True):
        old, steps = x.bounds[axis], torch.arange(new, dtype=torch.float32)
        places = (
            steps * ((old - 1) / (new - 1)) if align_corners else ((steps + 0.5) * (old / new) - 0.5).relu()
        )
        below = places.int().clamp(max=old - 1)
        share = (places - below).view(-1, *[1] * (3 - axis))
        lower, upper = (
            multiply(graph, index_select(graph, x, axis, Weight.of(neighbours)), Weight.of(weight))
            for neighbours, weight in ((below, 1 - share), ((below + 1).clamp(max=old - 1), share))
        )
        x = add(graph, lower, upper)
    return x


# By kernel. Each takes the arguments in order.
REWRITES: dict[str, Callable[..., Operand]] = {
    EMBEDDING: _look_up_in_pieces,
    PAD: _pad_by_joining,
    RMS_NORM: _compose_rms_norm,
    "aten.upsample_bilinear2d.vec": _interpolate,
}
