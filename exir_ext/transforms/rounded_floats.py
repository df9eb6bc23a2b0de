"""Finds the calls whose last digit matters, since the model goes on to round or to compare their result.

`ceil(log2(128))` is 8 if the logarithm is one ulp too large. This concerns only values that eager computes
exactly. After a trained layer no two machines agree on the last digit, so nothing is required there.
"""

from collections.abc import Mapping
from enum import IntEnum

import torch
from torch.fx import Graph, Node

from ptekit.exir_ext.graph.operators import CASTS, arguments, aten_op, family
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.torch_internals import is_fake
from ptekit.exir_ext.transforms.float_flow import (
    COMPARISONS,
    EQUALITIES,
    MATMULS_AND_CONVOLUTIONS,
    calls_where,
    float_inputs,
    floats_before,
    is_float,
)
from ptekit.exir_ext.transforms.handled_nans import tests_for_nan


class Exactness(IntEnum):
    """How much it matters that a result equals eager's to the last digit."""

    ANY = 0
    # Exactness is worth extra calls, but not a move to the CPU.
    PREFERRED = 1
    REQUIRED = 2


_ROUNDING = frozenset({"floor", "ceil", "round", "trunc", "fix", "frac", "floor_divide", "remainder", "fmod"})
_CONVERSIONS = frozenset({"to", "type_as", "copy"})
_SEARCHES = frozenset({"bucketize", "searchsorted", "histc", "isin"})
_SIGN_TESTS = frozenset({"sign", "sgn", "signbit", "heaviside", "logical_not"})
# Only these functions can get a zero or a sign wrong. Any other gets both right, however inexact it is.
_CROSSING_ZERO = frozenset({"add", "sub", "rsub", "log", "log2", "log10"})
# The results of these operators often lie exactly on a threshold, as `2 ** 3` does on 8. Those of `sigmoid`
# or `sin` do not.
_OFTEN_ON_A_THRESHOLD = frozenset({"pow", "exp2", "float_power", "avg_pool1d", "avg_pool2d", "avg_pool3d"})

_NEVER_REPRODUCIBLE = frozenset(
    {"layer_norm", "native_layer_norm", "group_norm", "native_group_norm", "instance_norm", "rms_norm"}
    | {"scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu", "dequantize"}
)
# Some elements of these operators' results may come from a bound, or from another operand.
_SELECTING = frozenset(
    {"clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "minimum", "maximum", "min", "max"}
    | {"where", "masked_fill", "cat", "stack", "index_put", "slice_scatter", "select_scatter"}
)
# This many of a weight's elements are enough to tell a trained weight from, say, a kernel of ones.
_WEIGHTS_TO_LOOK_AT = 4096
# A weight is taken for hand-written if each element is a multiple of one over this.
_HAND_WRITTEN_DENOMINATOR = 256


def calls_before_rounding(
    graph: Graph, constants: Mapping[Node, torch.Tensor], state: Mapping[Node, Node]
) -> dict[Node, Exactness]:
    """Returns the exactness that each float call before a rounding or a comparison should have."""
    rounding = list(calls_where(graph, _needs_the_value))
    ordering = list(calls_where(graph, _needs_the_order))
    if not rounding and not ordering:
        return {}
    attainable = _attainable(graph, constants)

    def may_be_exact(node: Node) -> bool:
        return attainable[node] is not Exactness.ANY and not _rounds(node)

    wanted = {
        node: Exactness.REQUIRED if family(node) in _OFTEN_ON_A_THRESHOLD else Exactness.PREFERRED
        for node in floats_before(ordering, state, may_be_exact)
    }
    wanted |= dict.fromkeys(floats_before(rounding, state, may_be_exact), Exactness.REQUIRED)
    return {node: min(exactness, attainable[node]) for node, exactness in wanted.items()}


def _rounds(node: Node) -> bool:
    is_rounded_division = family(node) in ("div", "divide") and node.kwargs.get("rounding_mode") is not None
    return is_rounded_division or family(node) in _ROUNDING


def _converted_to(node: Node) -> torch.dtype | None:
    """Returns the integer or bool dtype to which a call converts, if it is such a conversion."""
    is_conversion = aten_op(node) in CASTS or family(node) in _CONVERSIONS
    return tensors_of(node)[0].dtype if is_conversion and not is_float(node) else None


def _needs_the_value(node: Node) -> bool:
    """Says whether a call's result can change with the last digit of an operand that is a round number."""
    if family(node) in EQUALITIES:
        return not tests_for_nan(node) and not _compares_with_zero(node)
    return _rounds(node) or _converted_to(node) not in (None, torch.bool)


def _needs_the_order(node: Node) -> bool:
    """Says whether a call's result depends on which side of a threshold its operand lies."""
    if _compares_with_zero(node) or family(node) in _SIGN_TESTS or _converted_to(node) is torch.bool:
        return any(map(_may_cross_zero, float_inputs(node)))
    return family(node) in _SEARCHES or (family(node) in COMPARISONS and not tests_for_nan(node))


def _compares_with_zero(node: Node) -> bool:
    return family(node) in COMPARISONS and arguments(node).get("other") == 0


def _may_cross_zero(node: Node) -> bool:
    if family(node) in ("abs", "neg") or getattr(aten_op(node), "is_view", False):
        return any(map(_may_cross_zero, float_inputs(node)))
    return family(node) in _CROSSING_ZERO


def _attainable(graph: Graph, constants: Mapping[Node, torch.Tensor]) -> dict[Node, Exactness]:
    """Returns the most exactness that is worth asking of each node.

    That is `REQUIRED` if all of its result can be reproduced exactly, and `PREFERRED` if only some can.
    """
    attainable: dict[Node, Exactness] = {}
    for node in graph.nodes:
        name = family(node)
        operands = [attainable[operand] for operand in float_inputs(node)]
        if not is_float(node) or _rounds(node):
            attainable[node] = Exactness.REQUIRED
        elif name in _NEVER_REPRODUCIBLE or (
            name in MATMULS_AND_CONVOLUTIONS and _is_trained(node, constants)
        ):
            attainable[node] = Exactness.ANY
        elif Exactness.ANY not in operands:
            attainable[node] = min(operands, default=Exactness.REQUIRED)
        else:
            attainable[node] = Exactness.PREFERRED if _has_exact_elements(node, operands) else Exactness.ANY
    return attainable


def _has_exact_elements(node: Node, operands: list[Exactness]) -> bool:
    """Says whether a call on inexact values may give some exact elements.

    For example, a box may be clipped to 224, and `x / x.max()` has a 1 in it.
    """
    if family(node) in ("div", "divide", "true_divide"):
        return operands == [Exactness.ANY, Exactness.ANY]
    if family(node) not in _SELECTING:
        return False
    has_bound = any(isinstance(arg, int | float) and arg != 0 for arg in node.args)
    is_along_an_axis = "dim" in str(aten_op(node)) or family(node) in ("cat", "stack")
    has_exact_operand = any(operand is not Exactness.ANY for operand in operands)
    return has_exact_operand or (has_bound and not is_along_an_axis)


def _is_trained(layer: Node, constants: Mapping[Node, torch.Tensor]) -> bool:
    """Says whether a constant of the layer has so many digits that sums of its products are rounded."""

    def has_many_digits(weight: torch.Tensor) -> bool:
        if is_fake(weight):
            return True
        sample = weight.detach().flatten()[:_WEIGHTS_TO_LOOK_AT].float()
        return bool((sample * _HAND_WRITTEN_DENOMINATOR).frac().any())

    operands = (_behind_views(operand) for operand in float_inputs(layer))
    return any(has_many_digits(constants[operand]) for operand in operands if operand in constants)


def _behind_views(node: Node) -> Node:
    while getattr(aten_op(node), "is_view", False):
        node = node.all_input_nodes[0]
    return node
