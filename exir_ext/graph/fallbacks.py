"""Decompositions of the operators that ExecuTorch does not decompose: PyTorch's own, and some of ptekit's."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.forms import FORMS
from ptekit.exir_ext.forms.table import IN_FLOAT32
from ptekit.exir_ext.graph.decompose import WHY_NOT_DECOMPOSED, trace
from ptekit.exir_ext.graph.operators import aten_op, is_getitem, used_results
from ptekit.exir_ext.graph.programs import depends_on_data
from ptekit.exir_ext.graph.provenance import mark
from ptekit.exir_ext.torch_internals import reference_decompositions
from ptekit.exir_ext.verdict import Refusal

# A decomposition into more calls than this is not used.
_MAX_CALLS = 500
# The key of the mark that says why a call's decomposition must not be computed in fp16.
NEEDS_FLOAT32 = "ptekit_needs_float32"


def fallback_decomposition(node: Node) -> GraphModule | None:
    """Returns a node's decomposition into ATen operators, or None if there is none for its arguments.

    The decomposition's results that are used have the same dtypes and shapes as the node's.
    """
    # The operator is a view if the node calls its copying variant, which may have a decomposition of its own.
    op: Any = node.target if node.target in FORMS else aten_op(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    if op is not node.target or depends_on_data(node) or (is_random and op not in FORMS):
        return None
    key = op if op in FORMS else str(op)
    for decomposition in filter(None, (FORMS.get(key), reference_decompositions().get(op))):
        # A decomposition need not support all arguments, and may raise any exception for the others.
        with suppress(Exception):
            if traced := _traced(node, decomposition):
                if key in IN_FLOAT32:
                    mark(node, NEEDS_FLOAT32, "it computes positions or a series, which need full precision")
                return traced
    return None


def _traced(node: Node, decomposition: Callable[..., Any]) -> GraphModule | None:
    try:
        traced = trace(node, decomposition, decompositions=core_decompositions(), functional=True)
    except Refusal as refusal:
        mark(node, WHY_NOT_DECOMPOSED, str(refusal))
        return None
    traced.graph.eliminate_dead_code()
    calls = list(calls_in(traced))
    if len(calls) > _MAX_CALLS:
        return None
    if any(call.target is node.target or str(call.target).startswith("prims.") for call in calls):
        return None
    expected = _dtypes_and_shapes(node.meta["val"])
    actual = _dtypes_and_shapes(_fake_results(traced))
    used = used_results(node) or {0}
    return traced if len(actual) == len(expected) and all(actual[n] == expected[n] for n in used) else None


def calls_in(traced: GraphModule) -> Iterator[Node]:
    """Yields the calls of a traced decomposition, apart from those of `getitem`."""
    return (node for node in traced.graph.nodes if node.op == "call_function" and not is_getitem(node))


def _fake_results(traced: GraphModule) -> Any:
    return torch.fx.node.map_arg(traced.graph.output_node().args[0], lambda node: node.meta["val"])


def _dtypes_and_shapes(results: Any) -> list[tuple[torch.dtype, str]]:
    """Returns each result's dtype and shape. Shapes are text, since comparing SymInts would add guards."""
    tensors = results if isinstance(results, list | tuple) else [results]
    return [(tensor.dtype, str(tensor.shape)) for tensor in tensors]
