"""Linear layers and matrix products."""

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR, linear_takes
from ptekit.backends.vulkan.kernels.movement import CAT, VIEW
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.dequantize import decoded
from ptekit.backends.vulkan.ops.encoded import Encoded, Piece
from ptekit.backends.vulkan.ops.movement import take, transpose, view
from ptekit.backends.vulkan.ops.quantized import has_linear_kernel, times_integers
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.steady import steady_linear
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import Condition

_MATRIX_WEIGHT = Condition("its weight must be a matrix")


@lowers(aten.linear.default, given=[_MATRIX_WEIGHT])
def linear(graph: Builder, x: Operand, weight: Operand | Encoded, bias: Operand | None = None) -> Operand:
    if isinstance(weight, Encoded):
        return _linear_on_small_weight(graph, x, weight, bias)
    _MATRIX_WEIGHT.require(weight.rank == 2)
    shape = (*x.shape[:-1], weight.shape[0])
    if not isinstance(weight, Weight):
        rows = view(graph, x, (product(x.shape[:-1]), x.shape[-1]))
        result: Operand = graph.call("aten.mm.default", rows, transpose(graph, weight))
    else:
        # A view that only regroups rows can come after instead, where it often meets its inverse.
        viewed = graph.source(x, VIEW)
        if viewed and viewed["x"].size(-1) == x.shape[-1] and linear_takes(viewed["x"]):
            x = viewed["x"]
        elif not linear_takes(x):
            x = view(graph, x, (product(x.shape[:-2]), x.size(-2), x.shape[-1]))
        fused = bias if isinstance(bias, Weight) and bias.shape == weight.shape[:1] else None
        if Quirk.UNSTEADY_PRODUCTS in graph.target.quirks:
            result = steady_linear(graph, x, weight, fused)
        else:
            result = graph.call(LINEAR, x, weight, fused)
        bias = None if fused else bias
    unbiased = view(graph, result, shape)
    return unbiased if bias is None else add(graph, unbiased, bias)


def _linear_on_small_weight(graph: Builder, x: Operand, weight: Encoded, bias: Operand | None) -> Operand:
    if weight.bits == 16 and (weight.is_transposed or not weight.is_tied):
        return linear(graph, x, weight.unscaled(), bias)
    if weight.is_transposed or not has_linear_kernel(weight):
        return linear(graph, x, decoded(graph, weight), bias)
    outputs = weight.shape[0]
    is_one_matrix = x.rank == 3 and x.shape[0] == 1 and not weight.zeros
    rows = x if is_one_matrix else view(graph, x, (product(x.shape[:-1]), x.shape[-1]))
    fused = bias if isinstance(bias, Weight) and bias.shape == (outputs,) else None

    def by_piece(piece: Piece) -> Operand:
        if weight.scales:
            return times_integers(graph, rows, piece, weight.scales, fused and piece.of(fused))
        return linear(graph, rows, piece.values, fused and piece.of(fused))

    parts = list(map(by_piece, weight.pieces(graph.target)))
    joined = graph.call(CAT, parts, rows.rank - 1) if len(parts) > 1 else parts[0]
    result = view(graph, take(graph, joined, -1, 0, outputs), (*x.shape[:-1], outputs))
    return result if bias is fused or bias is None else add(graph, result, bias)


@lowers(aten.mm.default)
def mm(graph: Builder, left: Operand, right: Operand | Encoded, bias: Operand | None = None) -> Operand:
    if isinstance(right, Encoded):
        return linear(graph, left, right.transposed(), bias)
    if isinstance(right, Weight):
        return linear(graph, left, transpose(graph, right), bias)
    result = graph.call("aten.mm.default", left, right)
    return result if bias is None else add(graph, result, bias)


@lowers(aten.addmm.default)
def addmm(
    graph: Builder, bias: Operand, left: Operand, right: Operand | Encoded, beta: float, alpha: float
) -> Operand:
    if alpha == beta == 1:
        return mm(graph, left, right, bias)
    scaled = multiply(graph, mm(graph, left, right), alpha)
    # With beta 0, PyTorch ignores even a NaN in the bias.
    return scaled if beta == 0 else add(graph, scaled, bias, alpha=beta)


@lowers(aten.bmm.default)
def bmm(graph: Builder, left: Operand, right: Operand) -> Operand:
    return graph.call("aten.bmm.default", left, right)
