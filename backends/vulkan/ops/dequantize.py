"""Decodes rows of a small weight on the GPU, by arithmetic on its 32-bit words.

The runtime's own quantized embedding is for int4 alone, and needs 8-bit storage, which many phones lack.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.ops.arithmetic import add, binary, minimum, multiply, subtract
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.encoded import Encoded, Piece
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import take, transpose, view
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import require

# Takes what each piece has, and the axis of its rows. Gives the wanted rows of all.
Pick = Callable[[Sequence[Weight], int], Operand]


def decoded(graph: Builder, weight: Encoded) -> Operand:
    graph.notes.append(
        "no kernel takes its weight in this form, so the GPU decodes it to floats on each call"
    )

    def all_rows(parts: Sequence[Weight], axis: int) -> Operand:
        joined = graph.call(CAT, list(parts), axis) if len(parts) > 1 else parts[0]
        return take(graph, joined, axis, 0, weight.shape[0])

    whole = view(graph, _rows(graph, weight, weight.pieces(graph.target), all_rows), weight.shape)
    return transpose(graph, whole, 0, 1) if weight.is_transposed else whole


def look_up(graph: Builder, table: Encoded, indices: Operand) -> Operand:
    """A row for each index, as a matrix."""
    indices = view(graph, graph.cast(indices, torch.int32), (product(indices.shape),))
    if table.is_transposed:
        return index_select(graph, decoded(graph, table), 0, indices)
    pieces = table.pieces(graph.target)
    if len(pieces) == 1:
        return _rows(graph, table, pieces, lambda parts, axis: index_select(graph, parts[0], axis, indices))
    require(table.shape[0] <= 2**24, "its table has more rows than a float can count")
    step = pieces[0].stop
    which = _floor_divide(graph, indices, step)
    within, which = (graph.cast(x, torch.int32) for x in (add(graph, indices, which, alpha=-step), which))
    are_chosen = [
        index_select(graph, Weight.of(row.clone()), 0, which)
        for row in torch.eye(len(pieces), dtype=torch.int32)
    ]

    def from_every_piece(parts: Sequence[Weight], axis: int) -> Operand:
        """All but one are multiplied by zero."""
        total: Operand | None = None
        for part, is_chosen in zip(parts, are_chosen, strict=True):
            places = within if part.shape[axis] == step else minimum(graph, within, part.shape[axis] - 1)
            flags = is_chosen if axis else view(graph, is_chosen, (*is_chosen.shape, 1))
            term = multiply(graph, index_select(graph, part, axis, places), flags)
            total = add(graph, total, term) if total else term
        return total or parts[0]

    return _rows(graph, table, pieces, from_every_piece)


def _rows(graph: Builder, weight: Encoded, pieces: Sequence[Piece], pick: Pick) -> Operand:
    words = pick([Weight.derive(_as_words, piece.values) for piece in pieces], 0)
    count, halves = words.shape[0], _halves_of(graph, words)

    def per_group(values: Weight) -> Operand:
        picked = pick([piece.by_group(values) for piece in pieces], 1)
        return view(graph, transpose(graph, picked), (count, weight.groups, 1))

    if weight.scales is None:
        numbers = _as_float16(graph, halves)
    else:
        numbers = view(
            graph,
            _digits(graph, halves, weight.bits),
            (count, weight.groups, weight.padded_width // weight.groups),
        )
        if weight.zeros:
            numbers = subtract(graph, numbers, per_group(weight.zeros))
        numbers = multiply(graph, numbers, per_group(weight.scales))
    return take(graph, view(graph, numbers, (count, product(numbers.shape[1:]))), 1, 0, weight.width)


def _as_words(values: torch.Tensor) -> torch.Tensor:
    """The same bytes. Only a row of an odd number of float16 needs one more."""
    is_odd = values.dtype == torch.float16 and values.shape[1] % 2
    return (F.pad(values, (0, 1)) if is_odd else values.contiguous()).view(torch.int32)


def _floor_divide(graph: Builder, x: Operand, power_of_two: Operand | float) -> Operand:
    return binary(graph, "aten.div.Tensor_mode", x, power_of_two, "floor", dtype=torch.float32)


def _halves_of(graph: Builder, words: Operand) -> Operand:
    """Each 16 bits as a whole float: the low ones unsigned, and the high ones signed.

    A float holds a word only once half of it is cleared, and the runtime has no shifts or masks for that.
    """
    raised = multiply(graph, words, 2**16)
    low = add(graph, multiply(graph, raised, 2.0**-16), _floor_divide(graph, raised, 2.0**32), alpha=-(2**16))
    high = multiply(graph, subtract(graph, words, graph.cast(low, torch.int32)), 2.0**-16)
    count, width = words.shape
    pairs = graph.call(CAT, [view(graph, half, (count, width, 1)) for half in (low, high)], 2)
    return view(graph, pairs, (count, 2 * width))


def _digits(graph: Builder, halves: Operand, bits: int) -> Operand:
    """The integers in each, along a new axis."""
    base = 2.0**bits
    places = Weight.of(base ** torch.arange(16 // bits))
    shifted = _floor_divide(graph, view(graph, halves, (*halves.shape, 1)), places)
    if bits == 8:
        return add(graph, shifted, _floor_divide(graph, add(graph, shifted, 128), base), alpha=-base)
    return add(graph, subtract(graph, shifted, 8), _floor_divide(graph, shifted, base), alpha=-base)


def _as_float16(graph: Builder, halves: Operand) -> Operand:
    """A float16's sign and exponent choose a first value and a step, which its mantissa counts."""
    flat = view(graph, halves, (product(halves.shape),))
    head = _floor_divide(graph, flat, 1024.0)
    mantissa, places = add(graph, flat, head, alpha=-1024), graph.cast(add(graph, head, 32), torch.int32)
    heads = (torch.arange(-32, 64) * 1024).to(torch.int16)
    firsts, seconds = (patterns.view(torch.float16).float() for patterns in (heads, heads + 1))
    steps = (seconds - firsts).nan_to_num(0, math.inf, -math.inf)
    first, step = (index_select(graph, Weight.of(table), 0, places) for table in (firsts, steps))
    return view(graph, add(graph, first, multiply(graph, step, mantissa)), halves.shape)
