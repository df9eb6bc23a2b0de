"""Decompositions for the calls that no cut makes small enough."""

from collections.abc import Callable
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Joined, Operand, Weight
from ptekit.backends.vulkan.kernels.movement import CAT, EMBEDDING, PAD
from ptekit.backends.vulkan.kernels.reduction import RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, floor, minimum, multiply, unary
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import broadcast
from ptekit.backends.vulkan.ops.reduction import MEAN, reduce
from ptekit.backends.vulkan.splitting.cut import TEXEL, add_all
from ptekit.backends.vulkan.splitting.pieces import Cutter, constant_like, joined, resized
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.sizes import Dynamic, bound, product
from ptekit.exir_ext.verdict import require

# Every integer up to this is exact in float32.
_LARGEST_EXACT_INTEGER = 2**24
# Fitting a tied layer's result into a texture is not worth more pieces of its table than about this many.
_MOST_PIECES_FOR_TEXTURE = 64


def table_rows_per_piece(table: Weight, target: Target) -> int:
    """Returns all the rows if the table fits, or else a power of two, which floats divide by exactly."""
    rows, width = table.shape
    if rows * width <= target.buffer_elements:
        return rows
    most = max(target.buffer_elements // width, 1)
    if table.dtype == torch.float16:
        # In float16, a linear layer that shares the table has to write a texture.
        fitting_a_texture = TEXEL * target.texture_extents[0]
        most = min(most, max(fitting_a_texture, rows // _MOST_PIECES_FOR_TEXTURE))
    return 1 << (most.bit_length() - 1)


def _look_up_in_pieces(graph: Cutter, table: Weight, indices: Operand, *settings: Any) -> Operand:
    """Reads every piece of the table at the index within a piece, and multiplies all but one by zero."""
    rows = table.shape[0]
    step = table_rows_per_piece(table, graph.target)
    # Zero times an infinity would be NaN.
    if step == rows or (table.is_known and not _is_finite(table)):
        return graph.emit(EMBEDDING, table, indices, *settings)
    require(rows <= _LARGEST_EXACT_INTEGER, "its table has more rows than a float can count")

    float_indices = graph.cast(indices, torch.float32)
    float_pieces = floor(graph, multiply(graph, float_indices, 1 / step))
    row_in_piece = graph.cast(add(graph, float_indices, float_pieces, alpha=-step), torch.int32)
    piece_number = graph.cast(float_pieces, torch.int32)

    starts = range(0, rows, step)
    total: Operand | None = None
    for start, one_hot in zip(starts, torch.eye(len(starts), dtype=table.dtype), strict=True):
        piece = graph.cut(table, 0, start, min(start + step, rows))
        row = row_in_piece if piece.shape[0] == step else minimum(graph, row_in_piece, rows - start - 1)
        looked_up = graph.call(EMBEDDING, piece, row, *settings)
        is_chosen = graph.call(EMBEDDING, Weight.of(one_hot[:, None].clone()), piece_number, *settings)
        term = graph.call("aten.mul.Tensor", looked_up, is_chosen)
        total = add_all(graph, [total, term]) if total else term
    assert total is not None
    return total


def _is_finite(weight: Weight) -> bool:
    return bool(torch.stack(weight.read().aminmax()).isfinite().all())


def _pad_by_concatenating(graph: Cutter, x: Operand, amounts: list[int], value: float) -> Operand:
    filler = constant_like(x, value)
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        if not before and not after:
            continue
        left = [broadcast(graph, filler, resized(x.shape, axis, before))] if before > 0 else []
        right = [broadcast(graph, filler, resized(x.shape, axis, after))] if after > 0 else []
        padded = resized(x.shape, axis, x.shape[axis] + before + after)
        is_dynamic_whole = isinstance(x.shape[axis], Dynamic) and not isinstance(x, Joined)
        fits_a_buffer = x.rank <= 4 and bound(product(padded)) <= graph.target.buffer_elements
        if is_dynamic_whole and fits_a_buffer and min(before, after) >= 0:
            # Cutting a dynamic axis would take a table of positions as long as the axis.
            x = graph.call(CAT, [*left, x, *right], axis)
            continue
        # A negative amount crops.
        middle = graph.cut(x, axis, max(-before, 0), x.bounds[axis] + min(after, 0), fill=value)
        x = joined([*left, middle, *right], axis, padded[axis])
    return x


def _rms_norm(graph: Cutter, x: Operand, weight: Weight, eps: float) -> Operand:
    mean_square = reduce(graph, MEAN, multiply(graph, x, x), [-1])
    inverse_rms = unary(graph, "aten.rsqrt.default", add(graph, mean_square, eps))
    return multiply(graph, multiply(graph, x, inverse_rms), weight)


def _upsample_bilinear(graph: Cutter, x: Operand, sizes: list[int], align_corners: bool, _: None) -> Operand:
    """Interpolates along one axis at a time, between the two neighbours of each new position."""
    for axis, new_size in zip((2, 3), sizes, strict=True):
        old_size = x.bounds[axis]
        steps = torch.arange(new_size, dtype=torch.float32)
        if align_corners:
            positions = steps * ((old_size - 1) / (new_size - 1))
        else:
            positions = ((steps + 0.5) * (old_size / new_size) - 0.5).relu()
        below = positions.int().clamp(max=old_size - 1)
        above = (below + 1).clamp(max=old_size - 1)
        share_above = (positions - below).view(-1, *[1] * (3 - axis))
        lower = multiply(graph, index_select(graph, x, axis, Weight.of(below)), Weight.of(1 - share_above))
        upper = multiply(graph, index_select(graph, x, axis, Weight.of(above)), Weight.of(share_above))
        x = add(graph, lower, upper)
    return x


# Each kernel's decomposition takes the builder, and then the kernel's arguments in order.
DECOMPOSITIONS: dict[str, Callable[..., Operand]] = {
    EMBEDDING: _look_up_in_pieces,
    PAD: _pad_by_concatenating,
    RMS_NORM: _rms_norm,
    "aten.upsample_bilinear2d.vec": _upsample_bilinear,
}
