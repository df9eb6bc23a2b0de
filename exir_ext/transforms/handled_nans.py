"""Finds the calls whose NaNs and infinities the model goes on to test for, or to replace."""

import math
from collections.abc import Mapping

from torch.fx import Graph, Node

from ptekit.exir_ext.graph.operators import arguments, family
from ptekit.exir_ext.graph.provenance import ancestor_operators
from ptekit.exir_ext.transforms.float_flow import COMPARISONS, calls_where, floats_before

_TESTS = frozenset(
    {"isnan", "isinf", "isposinf", "isneginf", "isfinite", "nan_to_num"}
    | {"nansum", "nanmean", "nanmedian", "nanquantile", "fmax", "fmin"}
)
# The decompositions of operators with these words in their names have NaN tests of their own.
_WITH_TESTS_INSIDE = ("softmax", "attention", "logsumexp")


def calls_before_nan_tests(graph: Graph, state: Mapping[Node, Node]) -> set[Node]:
    return floats_before(calls_where(graph, _is_the_models_test), state)


def _is_the_models_test(node: Node) -> bool:
    """Says whether a call is a NaN test that the model wrote, as opposed to part of a decomposition."""
    return tests_for_nan(node) and not any(
        word in ancestor for ancestor in ancestor_operators(node) for word in _WITH_TESTS_INSIDE
    )


def tests_for_nan(node: Node) -> bool:
    """Says whether a call tests for, skips or replaces NaN or infinity."""
    name = family(node)
    if name in COMPARISONS:
        left, right = list(arguments(node).values())[:2]
        return left is right or (isinstance(right, float) and math.isinf(right))
    if name == "isclose":
        return arguments(node)["equal_nan"]
    return name in _TESTS
