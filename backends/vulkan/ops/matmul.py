"""Linear layers and matmuls."""

from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR, linear_takes
from ptekit.backends.vulkan.kernels.movement import CAT, VIEW
from ptekit.backends.vulkan.ops.adreno import adreno_linear
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.dequantize import dequantize_on_gpu
from ptekit.backends.vulkan.ops.movement import take, transpose, view, with_rank
from ptekit.backends.vulkan.ops.quantized import has_linear_kernel, integer_linear
from ptekit.backends.vulkan.ops.quantized_weight import Piece, QuantizedWeight
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.graph.operators import arguments, aten, first_input
from ptekit.exir_ext.graph.roles import Role, has_role
from ptekit.exir_ext.graph.sizes import product
from ptekit.exir_ext.verdict import Condition

_MATRIX_WEIGHT = Condition("its weight must be a matrix")


@lowers(aten.linear.default, given=[_MATRIX_WEIGHT])
def linear_layer(
    builder: Builder, x: Operand, weight: Operand | QuantizedWeight, bias: Operand | None, *, node: Node
) -> Operand:
    if not _is_one_of_many_steps(node) or x.rank not in (2, 3) or x.size(-3) != 1:
        return linear(builder, x, weight, bias)
    # The runtime packs a copy of the weight for each call of `linear`, while matmuls share one tensor.
    stored = weight.values if isinstance(weight, QuantizedWeight) else weight
    matrix = builder.shared(
        (linear_layer, stored, x.rank), lambda: _as_right_operand(builder, weight, x.rank)
    )
    result = builder.call("aten.mm.default" if x.rank == 2 else "aten.bmm.default", x, matrix)
    return result if bias is None else add(builder, result, bias)


def _is_one_of_many_steps(node: Node) -> bool:
    """Says whether a linear layer is a step of a recurrent layer, whose other steps have the same weight."""
    weight = arguments(node)["weight"]
    stored = first_input(weight) if is_quantized_weight(weight) else weight
    return has_role(node, Role.RECURRENT_LAYER) and len(stored.users) > 1


def _as_right_operand(builder: Builder, weight: Operand | QuantizedWeight, rank: int) -> Operand:
    floats = dequantize_on_gpu(builder, weight) if isinstance(weight, QuantizedWeight) else weight
    return with_rank(builder, transpose(builder, floats), rank)


def linear(
    builder: Builder, x: Operand, weight: Operand | QuantizedWeight, bias: Operand | None = None
) -> Operand:
    if isinstance(weight, QuantizedWeight):
        return _quantized_linear(builder, x, weight, bias)
    _MATRIX_WEIGHT.require(weight.rank == 2)
    shape = (*x.shape[:-1], weight.shape[0])
    if not isinstance(weight, Weight):
        rows = view(builder, x, (product(x.shape[:-1]), x.shape[-1]))
        result: Operand = builder.call("aten.mm.default", rows, transpose(builder, weight))
    else:
        # A view that only regroups rows is moved after the layer, where it often cancels with its inverse.
        viewed = builder.producer_args(x, VIEW)
        if viewed and viewed["x"].size(-1) == x.shape[-1] and linear_takes(viewed["x"]):
            x = viewed["x"]
        elif not linear_takes(x):
            x = view(builder, x, (product(x.shape[:-2]), x.size(-2), x.shape[-1]))
        fused_bias = bias if isinstance(bias, Weight) and bias.shape == weight.shape[:1] else None
        if Quirk.UNSTEADY_PRODUCTS in builder.target.quirks:
            result = adreno_linear(builder, x, weight, fused_bias)
        else:
            result = builder.call(LINEAR, x, weight, fused_bias)
        bias = None if fused_bias else bias
    unbiased = view(builder, result, shape)
    return unbiased if bias is None else add(builder, unbiased, bias)


def _quantized_linear(builder: Builder, x: Operand, weight: QuantizedWeight, bias: Operand | None) -> Operand:
    if weight.bits == 16 and (weight.is_transposed or not weight.is_tied):
        return linear(builder, x, weight.unscaled(), bias)
    if weight.is_transposed or not has_linear_kernel(weight):
        return linear(builder, x, dequantize_on_gpu(builder, weight), bias)
    outputs = weight.shape[0]
    is_one_matrix = x.rank == 3 and x.shape[0] == 1 and not weight.zeros
    rows = x if is_one_matrix else view(builder, x, (product(x.shape[:-1]), x.shape[-1]))
    fused_bias = bias if isinstance(bias, Weight) and bias.shape == (outputs,) else None

    def by_piece(piece: Piece) -> Operand:
        if weight.scales:
            return integer_linear(builder, rows, piece, weight.scales, fused_bias and piece.of(fused_bias))
        return linear(builder, rows, piece.values, fused_bias and piece.of(fused_bias))

    parts = list(map(by_piece, weight.pieces(builder.target)))
    joined = builder.call(CAT, parts, rows.rank - 1) if len(parts) > 1 else parts[0]
    result = view(builder, take(builder, joined, -1, 0, outputs), (*x.shape[:-1], outputs))
    return result if bias is fused_bias or bias is None else add(builder, result, bias)


@lowers(aten.mm.default)
def mm(
    builder: Builder, left: Operand, right: Operand | QuantizedWeight, bias: Operand | None = None
) -> Operand:
    if isinstance(right, QuantizedWeight):
        return linear(builder, left, right.transposed(), bias)
    if isinstance(right, Weight):
        return linear(builder, left, transpose(builder, right), bias)
    result = builder.call("aten.mm.default", left, right)
    return result if bias is None else add(builder, result, bias)


@lowers(aten.addmm.default)
def addmm(
    builder: Builder,
    bias: Operand,
    left: Operand,
    right: Operand | QuantizedWeight,
    beta: float,
    alpha: float,
) -> Operand:
    if alpha == beta == 1:
        return mm(builder, left, right, bias)
    scaled = multiply(builder, mm(builder, left, right), alpha)
    # With beta 0, PyTorch ignores even a NaN in the bias.
    return scaled if beta == 0 else add(builder, scaled, bias, alpha=beta)


@lowers(aten.bmm.default)
def bmm(builder: Builder, left: Operand, right: Operand) -> Operand:
    return builder.call("aten.bmm.default", left, right)
