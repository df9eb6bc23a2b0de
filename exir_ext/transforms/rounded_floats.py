"""Finds the calls whose last digit counts, since the model goes on to round or to compare their result.

`ceil(log2(128))` is 8 if the logarithm is one step too large. That concerns only values which eager gets
exactly. After a trained layer no two machines agree on the last digit, so there nothing is asked.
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
    PRODUCTS,
    calls_where,
    float_inputs,
    floats_before,
    is_float,
)
from ptekit.exir_ext.transforms.handled_nans import tests_for_nan


class Exactness(IntEnum):
    """How much it matters that a result is eager's, to the last digit."""

    ANY = 0
    # Worth more calls, but no move to the CPU.
    PREFERRED = 1
    REQUIRED = 2


_ROUNDING = frozenset({"floor", "ceil", "round", "trunc", "fix", "frac", "floor_divide", "remainder", "fmod"})
_CONVERSIONS = frozenset({"to", "type_as", "copy"})
_SEARCHES = frozenset({"bucketize", "searchsorted", "histc", "isin"})
_SIGN_TESTS = frozenset({"sign", "sgn", "signbit", "heaviside", "logical_not"})
# Any other function gives zero, and the right sign, however inexact it is.
_CROSSING_ZERO = frozenset({"add", "sub", "rsub", "log", "log2", "log10"})
# Their results often lie right on a threshold, as `2 ** 3` does on 8. Those of `sigmoid` or `sin` do not.
_OFTEN_ROUND = frozenset({"pow", "exp2", "float_power", "avg_pool1d", "avg_pool2d", "avg_pool3d"})

_NEVER_REPRODUCIBLE = frozenset(
    {"layer_norm", "native_layer_norm", "group_norm", "native_group_norm", "instance_norm", "rms_norm"}
    | {"scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu", "dequantize"}
)
# Some elements of their result may come from a bound, or from another operand.
_SELECTING = frozenset(
    {"clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "minimum", "maximum", "min", "max"}
    | {"where", "masked_fill", "cat", "stack", "index_put", "slice_scatter", "select_scatter"}
)
# So many of a weight's numbers are enough to tell a trained one from, say, a kernel of ones.
_WEIGHTS_TO_LOOK_AT = 4096


def calls_before_rounding(
    graph: Graph, constants: Mapping[Node, torch.Tensor], state: Mapping[Node, Node]
) -> dict[Node, Exactness]:
    rounding = list(calls_where(graph, _needs_the_value))
    ordering = list(calls_where(graph, _needs_the_order))
    if not rounding and not ordering:
        return {}
    attainable = _attainable(graph, constants)

    def may_be_exact(node: Node) -> bool:
        return attainable[node] is not Exactness.ANY and not _rounds(node)

    wanted = {
        node: Exactness.REQUIRED if family(node) in _OFTEN_ROUND else Exactness.PREFERRED
        for node in floats_before(ordering, state, may_be_exact)
    }
    wanted |= dict.fromkeys(floats_before(rounding, state, may_be_exact), Exactness.REQUIRED)
    return {node: min(exactness, attainable[node]) for node, exactness in wanted.items()}


def _rounds(node: Node) -> bool:
    is_whole_quotient = family(node) in ("div", "divide") and node.kwargs.get("rounding_mode") is not None
    return is_whole_quotient or family(node) in _ROUNDING


def _converted_to(node: Node) -> torch.dtype | None:
    is_conversion = aten_op(node) in CASTS or family(node) in _CONVERSIONS
    return tensors_of(node)[0].dtype if is_conversion and not is_float(node) else None


def _needs_the_value(node: Node) -> bool:
    if family(node) in EQUALITIES:
        return not tests_for_nan(node) and not _compares_with_zero(node)
    return _rounds(node) or _converted_to(node) not in (None, torch.bool)


def _needs_the_order(node: Node) -> bool:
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
    """The most that is worth asking of each node.

    That is `REQUIRED` if all of its result can be reproduced exactly, and `PREFERRED` if only some can.
    """
    found: dict[Node, Exactness] = {}
    for node in graph.nodes:
        name = family(node)
        operands = [found[read] for read in float_inputs(node)]
        if not is_float(node) or _rounds(node):
            found[node] = Exactness.REQUIRED
        elif name in _NEVER_REPRODUCIBLE or (name in PRODUCTS and _is_trained(node, constants)):
            found[node] = Exactness.ANY
        elif Exactness.ANY not in operands:
            found[node] = min(operands, default=Exactness.REQUIRED)
        else:
            found[node] = Exactness.PREFERRED if _is_exact_in_places(node, operands) else Exactness.ANY
    return found


def _is_exact_in_places(node: Node, operands: list[Exactness]) -> bool:
    """For a call on inexact values. A box may be clipped to 224, and `x / x.max()` has a 1 in it."""
    if family(node) in ("div", "divide", "true_divide"):
        return operands == [Exactness.ANY, Exactness.ANY]
    if family(node) not in _SELECTING:
        return False
    has_bound = any(isinstance(arg, int | float) and arg != 0 for arg in node.args)
    is_along_an_axis = "dim" in str(aten_op(node)) or family(node) in ("cat", "stack")
    return any(operands) or (has_bound and not is_along_an_axis)


def _is_trained(layer: Node, constants: Mapping[Node, torch.Tensor]) -> bool:
    """Whether a constant of the layer has numbers so long that sums of their products are rounded."""

    def has_long_numbers(weight: torch.Tensor) -> bool:
        if is_fake(weight):
            return True
        some = weight.detach().flatten()[:_WEIGHTS_TO_LOOK_AT].float()
        return bool((some * 256).frac().any())

    reads = (_behind_views(read) for read in float_inputs(layer))
    return any(has_long_numbers(constants[read]) for read in reads if read in constants)


def _behind_views(node: Node) -> Node:
    while getattr(aten_op(node), "is_view", False):
        node = node.all_input_nodes[0]
    return node
