"""Linear layers for an Adreno 840, which has corrupted products in work groups of 8x8 and 4x16.

Those of 16x4 were right. The runtime takes them for over 20 outputs, and up to 20 rows in each matrix.
"""

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR, has_wide_groups
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT8
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import take, view
from ptekit.exir_ext.graph.sizes import bound, product

_MOST_ROWS = 20
_FEWEST_OUTPUTS = 24


def steady_linear(graph: Builder, x: Operand, weight: Weight, bias: Weight | None) -> Operand:
    """In place of a call of `LINEAR`."""
    outputs = weight.shape[0]
    if outputs <= _MOST_ROWS:
        _note(graph, f"its outputs are padded to {_FEWEST_OUTPUTS}")
        padded = steady_linear(graph, x, _with_more_outputs(weight), bias and _with_more_outputs(bias))
        return take(graph, padded, -1, 0, outputs)
    if has_wide_groups(x.shape, outputs):
        return graph.call(LINEAR, x, weight, bias)
    _note(graph, f"its rows go in batches of {_MOST_ROWS} or fewer")
    rows = product(x.shape[:-1])
    shapes = ((rows // count, count, x.shape[-1]) for count in range(_MOST_ROWS, 0, -1))
    # Batches of one row always do.
    batches = next(
        shape for shape in shapes if shape[0] * shape[1] == rows and has_wide_groups(shape, outputs)
    )
    result = graph.call(LINEAR, view(graph, x, batches), weight, bias)
    return view(graph, result, (*x.shape[:-1], outputs))


def steady_int8_linear(
    graph: Builder, x: Operand, weight: Weight, scales: Weight, bias: Weight | None
) -> Operand:
    """In place of a call of `LINEAR_INT8`, which takes no batch. Calls that share a weight upload it once."""
    outputs, rows = weight.shape[0], x.shape[-2]
    if outputs <= _MOST_ROWS:
        _note(graph, f"its outputs are padded to {_FEWEST_OUTPUTS}")
        weight, scales = map(_with_more_outputs, (weight, scales))
        padded = steady_int8_linear(graph, x, weight, scales, bias and _with_more_outputs(bias))
        return take(graph, padded, -1, 0, outputs)
    if bound(rows) <= _MOST_ROWS:
        return graph.call(LINEAR_INT8, x, weight, scales, bias)
    if not isinstance(rows, int):
        # Pieces would have to cover the upper bound, and make one token as slow as the longest prompt.
        return _by_the_float_kernel(graph, x, weight, scales, bias)
    _note(graph, f"it is a call for every {_MOST_ROWS} rows")
    pieces = (
        take(graph, x, -2, start, min(start + _MOST_ROWS, rows)) for start in range(0, rows, _MOST_ROWS)
    )
    return graph.call(
        CAT, [graph.call(LINEAR_INT8, piece, weight, scales, bias) for piece in pieces], x.rank - 2
    )


def _by_the_float_kernel(
    graph: Builder, x: Operand, weight: Weight, scales: Weight, bias: Weight | None
) -> Operand:
    _note(graph, "its integers are stored in float16, and scaled afterwards")
    # Below 1, so that sums of them stay in float16's range.
    halves = Weight.derive(lambda integers: (integers / 256).to(torch.float16), weight)
    factors = Weight.derive(lambda values: values * 256, scales)
    result = multiply(graph, steady_linear(graph, x, halves, None), factors)
    return result if bias is None else add(graph, result, bias)


def _with_more_outputs(weight: Weight) -> Weight:
    amounts = (*[0] * (2 * weight.rank - 1), _FEWEST_OUTPUTS - weight.shape[0])
    return Weight.derive(lambda values: F.pad(values, amounts), weight)


def _note(graph: Builder, change: str) -> None:
    graph.notes.append(f"for Adreno 8xx {change}; untested on the device")
