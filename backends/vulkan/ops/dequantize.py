"""Dequantizes rows of a weight on the GPU, by arithmetic on its 32-bit words.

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
from ptekit.backends.vulkan.ops.indexing import index_select
from ptekit.backends.vulkan.ops.movement import take, transpose, view
from ptekit.backends.vulkan.ops.quantized_weight import Piece, QuantizedWeight
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import require

# Selects the wanted rows from a weight that is in pieces. It is given one tensor for each piece, and the axis
# along which their rows lie.
RowSelector = Callable[[Sequence[Weight], int], Operand]


def dequantize_on_gpu(builder: Builder, weight: QuantizedWeight) -> Operand:
    """Returns the whole weight as a float32 tensor, which is computed on each run."""
    builder.notes.append(
        "no kernel takes its weight in this format, so the GPU decodes it to floats on each call"
    )

    def all_rows(parts: Sequence[Weight], axis: int) -> Operand:
        joined = builder.call(CAT, list(parts), axis) if len(parts) > 1 else parts[0]
        return take(builder, joined, axis, 0, weight.shape[0])

    whole = view(
        builder, _dequantized_rows(builder, weight, weight.pieces(builder.target), all_rows), weight.shape
    )
    return transpose(builder, whole, 0, 1) if weight.is_transposed else whole


def look_up(builder: Builder, table: QuantizedWeight, indices: Operand) -> Operand:
    """Returns a matrix with the table's dequantized row for each index."""
    indices = view(builder, builder.cast(indices, torch.int32), (product(indices.shape),))
    if table.is_transposed:
        return index_select(builder, dequantize_on_gpu(builder, table), 0, indices)
    pieces = table.pieces(builder.target)
    if len(pieces) == 1:
        return _dequantized_rows(
            builder, table, pieces, lambda parts, axis: index_select(builder, parts[0], axis, indices)
        )
    require(table.shape[0] <= 2**24, "its table has more rows than a float can count")
    rows_per_piece = pieces[0].stop
    piece_numbers = _floor_divide(builder, indices, rows_per_piece)
    row_in_piece = builder.cast(add(builder, indices, piece_numbers, alpha=-rows_per_piece), torch.int32)
    piece_numbers = builder.cast(piece_numbers, torch.int32)
    are_chosen = [
        index_select(builder, Weight.of(row.clone()), 0, piece_numbers)
        for row in torch.eye(len(pieces), dtype=torch.int32)
    ]

    def from_every_piece(parts: Sequence[Weight], axis: int) -> Operand:
        """Looks up each index in every piece, and multiplies all results but the right one by zero."""
        total: Operand | None = None
        for part, is_chosen in zip(parts, are_chosen, strict=True):
            rows = row_in_piece
            if part.shape[axis] != rows_per_piece:
                rows = minimum(builder, row_in_piece, part.shape[axis] - 1)
            flags = is_chosen if axis == 1 else view(builder, is_chosen, (*is_chosen.shape, 1))
            term = multiply(builder, index_select(builder, part, axis, rows), flags)
            total = add(builder, total, term) if total else term
        return total or parts[0]

    return _dequantized_rows(builder, table, pieces, from_every_piece)


def _dequantized_rows(
    builder: Builder, weight: QuantizedWeight, pieces: Sequence[Piece], select_rows: RowSelector
) -> Operand:
    words = select_rows([Weight.derive(_as_words, piece.values) for piece in pieces], 0)
    count = words.shape[0]
    half_words = _half_words(builder, words)

    def per_group(values: Weight, rank: int) -> Operand:
        picked = select_rows([piece.by_group(values) for piece in pieces], 1)
        return view(builder, transpose(builder, picked), (count, weight.groups, 1, 1)[:rank])

    if weight.scales is None:
        numbers = _unpack_fp16(builder, half_words)
    else:
        numbers = _integers_by_group(builder, half_words, weight)
        if weight.zeros:
            numbers = subtract(builder, numbers, per_group(weight.zeros, numbers.rank))
        numbers = multiply(builder, numbers, per_group(weight.scales, numbers.rank))
    return take(builder, view(builder, numbers, (count, product(numbers.shape[1:]))), 1, 0, weight.width)


def _as_words(values: torch.Tensor) -> torch.Tensor:
    """Views the bytes of each row as int32 words.

    Only a row of an odd number of fp16 values needs padding.
    """
    is_odd = values.dtype == torch.float16 and values.shape[1] % 2
    return (F.pad(values, (0, 1)) if is_odd else values.contiguous()).view(torch.int32)


def _floor_divide(builder: Builder, x: Operand, power_of_two: Operand | float) -> Operand:
    return binary(builder, "aten.div.Tensor_mode", x, power_of_two, "floor", dtype=torch.float32)


def _half_words(builder: Builder, words: Operand) -> Operand:
    """Splits each word into two floats that hold 16 bits each: the low half unsigned, the high half signed.

    A float can hold a word only once half of it is cleared, and the runtime has no shifts or masks for that.
    """
    # The int32 multiplication overflows, which drops the high half.
    raised = multiply(builder, words, 2**16)
    signed_low = multiply(builder, raised, 2.0**-16)
    low = add(builder, signed_low, _floor_divide(builder, raised, 2.0**32), alpha=-(2**16))
    high = multiply(builder, subtract(builder, words, builder.cast(low, torch.int32)), 2.0**-16)
    count, width = words.shape
    pairs = builder.call(CAT, [view(builder, half, (count, width, 1)) for half in (low, high)], 2)
    return view(builder, pairs, (count, 2 * width))


def _integers_by_group(builder: Builder, half_words: Operand, weight: QuantizedWeight) -> Operand:
    """Returns the integers, with an axis for the rows, one for the groups, and one or two within a group."""
    groups = (half_words.shape[0], weight.groups)
    group_size = weight.padded_width // weight.groups
    group_half_words, spare_bits = divmod(group_size * weight.bits, 16)
    if spare_bits:
        return view(builder, _unpack_integers(builder, half_words, weight.bits), (*groups, group_size))
    # A view is a copy, which is smaller before the integers are unpacked.
    return _unpack_integers(builder, view(builder, half_words, (*groups, group_half_words)), weight.bits)


def _unpack_integers(builder: Builder, half_words: Operand, bits: int) -> Operand:
    """Returns the signed integers that each half word holds, along a new last axis."""
    base = 2.0**bits
    place_values = base ** torch.arange(16 // bits)
    columns = view(builder, half_words, (*half_words.shape, 1))
    shifted = _floor_divide(builder, columns, Weight.of(place_values))
    # Each integer is its shifted value modulo the base. An int8 is signed, and an int4 is stored plus 8.
    if bits == 8:
        return add(builder, shifted, _floor_divide(builder, add(builder, shifted, 128), base), alpha=-base)
    higher = _floor_divide(builder, columns, Weight.of(base * place_values))
    return add(builder, subtract(builder, shifted, 8), higher, alpha=-base)


def _unpack_fp16(builder: Builder, half_words: Operand) -> Operand:
    """Returns the fp16 value whose bits each half word holds.

    The sign and exponent select a first value and a step from two tables, and the mantissa counts the steps.
    """
    flat = view(builder, half_words, (product(half_words.shape),))
    # The low 10 bits are the mantissa. The high 6, the sign and exponent, give a number from -32 to 63.
    head = _floor_divide(builder, flat, 1024.0)
    mantissa = add(builder, flat, head, alpha=-1024)
    table_rows = builder.cast(add(builder, head, 32), torch.int32)
    bit_patterns = (torch.arange(-32, 64) * 1024).to(torch.int16)
    firsts = bit_patterns.view(torch.float16).float()
    seconds = (bit_patterns + 1).view(torch.float16).float()
    steps = (seconds - firsts).nan_to_num(0, math.inf, -math.inf)
    first = index_select(builder, Weight.of(firsts), 0, table_rows)
    step = index_select(builder, Weight.of(steps), 0, table_rows)
    return view(builder, add(builder, first, multiply(builder, step, mantissa)), half_words.shape)
