"""Decompositions of the operators that ExecuTorch does not decompose: PyTorch's own, and some of ptekit's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.forms import FORMS
from ptekit.exir_ext.graph.decompose import trace
from ptekit.exir_ext.graph.operators import aten_op, is_getitem
from ptekit.exir_ext.graph.programs import depends_on_data
from ptekit.exir_ext.torch_internals import reference_decompositions

# A decomposition into more calls than this is not used.
_MAX_CALLS = 400


def fallback_decomposition(node: Node) -> GraphModule | None:
    """Returns a node's decomposition into ATen operators, or None if there is none for its arguments.

    The decomposition's results have the same dtypes and shapes as the node's.
    """
    op: Any = aten_op(node)
    decomposition = FORMS.get(op) or reference_decompositions().get(op)
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    if decomposition is None or op is not node.target or depends_on_data(node) or is_random:
        return None
    # A decomposition need not support all arguments, and may raise any exception for those that it does not.
    with suppress(Exception):
        traced = trace(node, decomposition, decompositions=core_decompositions(), functional=True)
        traced.graph.eliminate_dead_code()
        calls = list(calls_in(traced))
        if len(calls) > _MAX_CALLS:
            return None
        if any(call.target is op or str(call.target).startswith("prims.") for call in calls):
            return None
        if _dtypes_and_shapes(node.meta["val"]) == _dtypes_and_shapes(_fake_results(traced)):
            return traced
    return None


def calls_in(traced: GraphModule) -> Iterator[Node]:
    """Yields the calls of a traced decomposition, apart from those of `getitem`."""
    return (node for node in traced.graph.nodes if node.op == "call_function" and not is_getitem(node))


def _fake_results(traced: GraphModule) -> Any:
    return torch.fx.node.map_arg(traced.graph.output_node().args[0], lambda node: node.meta["val"])


def _dtypes_and_shapes(results: Any) -> list[tuple[torch.dtype, str]]:
    """Returns each result's dtype and shape. Shapes are text, since comparing SymInts would add guards."""
    tensors = results if isinstance(results, list | tuple) else [results]
    return [(tensor.dtype, str(tensor.shape)) for tensor in tensors]
