"""Estimates the work of calls, and finds the partitions whose work does not justify their transfers."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Node

from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.formatting import readable_size
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.programs import tensors_around, tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.verdict import Verdict

# A partition's nodes, with the nodes that enter it and the nodes that leave it.
Crossing = tuple[list[Node], tuple[list[Node], list[Node]]]
# These operators read only as many elements as they write.
_GATHERS = (aten.gather.default, aten.index.Tensor, aten.index_select.default, aten.embedding.default)


def _elements(shape: Iterable[Any]) -> int:
    # A size with no bound counts as 0 here. It stops the export later, with a message that gives the cause.
    return math.prod(upper_bound(size) or 0 for size in shape)


def bytes_of(nodes: Iterable[Node]) -> int:
    return sum(_elements(x.shape) * x.element_size() for node in nodes for x in tensors_of(node))


def multiplications(node: Node) -> int:
    """Counts the multiplications of a matmul, a convolution or attention, at the sizes' upper bounds.

    It returns 0 for any other call.
    """
    op = aten_op(node)
    results = tensors_of(node)
    written = _elements(results[0].shape) if results else 0
    if op in (aten.bmm.default, aten.mm.default, aten.matmul.default, aten.linear.default):
        return written * _elements(first_input(node).meta["val"].shape[-1:])
    if op is aten.addmm.default:
        return written * _elements(arguments(node)["mat1"].meta["val"].shape[-1:])
    if op is aten.scaled_dot_product_attention.default:
        return 2 * written * _elements(arguments(node)["key"].meta["val"].shape[-2:-1])
    layer = layer_of(node)
    if layer is None or layer.kind is LayerKind.EMBEDDING:
        return 0
    shape = layer.weight.meta["val"].shape
    output_channels = shape[1] if layer.is_transposed else shape[0]
    return written * _elements(shape) // output_channels


def _work(node: Node) -> int:
    """Estimates a call's work by its multiplications, or else by the elements that it touches."""
    if is_getitem(node):
        return 0
    if count := multiplications(node):
        return count
    if getattr(aten_op(node), "is_view", False) or aten_op(node) in _GATHERS:
        return sum(_elements(tensor.shape) for tensor in tensors_of(node))
    return max((_elements(tensor.shape) for tensor in tensors_around(node)), default=0)


def not_worth_crossing(crossings: Sequence[Crossing], cost_of: Callable[[int], int]) -> dict[Node, Verdict]:
    """Refuses the nodes of each partition whose work is less than the cost of its inputs and outputs.

    If no partition is worth its cost, the program is too small for this to matter, and nothing is refused.
    """
    refused: dict[Node, Verdict] = {}
    has_worthwhile_partition = False
    for nodes, (entering, leaving) in crossings:
        size = bytes_of((*entering, *leaving))
        work = sum(map(_work, nodes))
        if work >= cost_of(size) or any(aten_op(node) in DEFINITIONS for node in nodes):
            has_worthwhile_partition = True
            continue
        reason = (
            f"its partition has too little work to pay for moving {readable_size(size)} "
            "(keep_small_partitions=True keeps it)"
        )
        refused |= dict.fromkeys(nodes, Verdict(False, reason))
    return refused if has_worthwhile_partition else {}
