"""Linear layers for an Adreno 840, which has corrupted matmuls in work groups of 8x8 and 4x16.

Work groups of 16x4 were right. The runtime picks those for over 20 outputs and up to 20 rows in each matrix.
"""

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR, has_wide_groups
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT8
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import take, view
from ptekit.exir_ext.graph.sizes import bound, product

_MOST_ROWS = 20
_FEWEST_OUTPUTS = 24


def adreno_linear(builder: Builder, x: Operand, weight: Weight, bias: Weight | None) -> Operand:
    """Computes what `LINEAR` does, in shapes that get work groups of 16x4."""
    outputs = weight.shape[0]
    if outputs <= _MOST_ROWS:
        _note(builder, f"its outputs are padded to {_FEWEST_OUTPUTS}")
        padded = adreno_linear(builder, x, _with_more_outputs(weight), bias and _with_more_outputs(bias))
        return take(builder, padded, -1, 0, outputs)
    if has_wide_groups(x.shape, outputs):
        return builder.call(LINEAR, x, weight, bias)
    _note(builder, f"its rows go in batches of {_MOST_ROWS} or fewer")
    rows = product(x.shape[:-1])
    shapes = ((rows // count, count, x.shape[-1]) for count in range(_MOST_ROWS, 0, -1))
    # Batches of one row always qualify, so the search finds a shape.
    batches = next(
        shape for shape in shapes if shape[0] * shape[1] == rows and has_wide_groups(shape, outputs)
    )
    result = builder.call(LINEAR, view(builder, x, batches), weight, bias)
    return view(builder, result, (*x.shape[:-1], outputs))


def adreno_int8_linear(
    builder: Builder, x: Operand, weight: Weight, scales: Weight, bias: Weight | None
) -> Operand:
    """Computes what `LINEAR_INT8` does, in shapes that get work groups of 16x4.

    That kernel takes no batch, so there is a call for each slice of rows. They upload their weight once.
    """
    outputs = weight.shape[0]
    rows = x.shape[-2]
    if outputs <= _MOST_ROWS:
        _note(builder, f"its outputs are padded to {_FEWEST_OUTPUTS}")
        weight, scales = map(_with_more_outputs, (weight, scales))
        padded = adreno_int8_linear(builder, x, weight, scales, bias and _with_more_outputs(bias))
        return take(builder, padded, -1, 0, outputs)
    if bound(rows) <= _MOST_ROWS:
        return builder.call(LINEAR_INT8, x, weight, scales, bias)
    if not isinstance(rows, int):
        # Pieces would have to cover the upper bound, and make one token as slow as the longest prompt.
        return _with_float_kernel(builder, x, weight, scales, bias)
    _note(builder, f"it is a call for every {_MOST_ROWS} rows")
    results = []
    for start in range(0, rows, _MOST_ROWS):
        piece = take(builder, x, -2, start, min(start + _MOST_ROWS, rows))
        results.append(builder.call(LINEAR_INT8, piece, weight, scales, bias))
    return builder.call(CAT, results, x.rank - 2)


def _with_float_kernel(
    builder: Builder, x: Operand, weight: Weight, scales: Weight, bias: Weight | None
) -> Operand:
    _note(builder, "its integers are stored in float16, and scaled afterwards")
    # The values are scaled below 1, so that their sums stay in fp16's range.
    fp16_weight = Weight.derive(lambda integers: (integers / 256).to(torch.float16), weight)
    factors = Weight.derive(lambda values: values * 256, scales)
    result = multiply(builder, adreno_linear(builder, x, fp16_weight, None), factors)
    return result if bias is None else add(builder, result, bias)


def _with_more_outputs(weight: Weight) -> Weight:
    amounts = (*[0] * (2 * weight.rank - 1), _FEWEST_OUTPUTS - weight.shape[0])
    return Weight.derive(lambda values: F.pad(values, amounts), weight)


def _note(builder: Builder, change: str) -> None:
    builder.notes.append(f"for Adreno 8xx {change}; untested on the device")
