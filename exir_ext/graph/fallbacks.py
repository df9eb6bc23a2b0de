"""Forms of an operator that ExecuTorch does not decompose: PyTorch's own, and a few of ptekit's."""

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

_MOST_PIECES = 400


def fallback_decomposition(node: Node) -> GraphModule | None:
    """In ATen's operators, and with the same dtypes. None if there is none for these arguments."""
    op: Any = aten_op(node)
    form = FORMS.get(op) or reference_decompositions().get(op)
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    if form is None or op is not node.target or depends_on_data(node) or is_random:
        return None
    # A form need not hold for every argument, and says so in any way.
    with suppress(Exception):
        traced = trace(node, form, decompositions=core_decompositions(), functional=True)
        traced.graph.eliminate_dead_code()
        calls = list(pieces(traced))
        is_plain = all(
            piece.target is not op and not str(piece.target).startswith("prims.") for piece in calls
        )
        if is_plain and len(calls) <= _MOST_PIECES and _types(node.meta["val"]) == _types(_results(traced)):
            return traced
    return None


def pieces(traced: GraphModule) -> Iterator[Node]:
    return (node for node in traced.graph.nodes if node.op == "call_function" and not is_getitem(node))


def _results(traced: GraphModule) -> Any:
    return torch.fx.node.map_arg(traced.graph.output_node().args[0], lambda node: node.meta["val"])


def _types(values: Any) -> list[Any]:
    return [(x.dtype, str(x.shape)) for x in (values if isinstance(values, list | tuple) else [values])]
