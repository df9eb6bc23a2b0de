"""Estimates of work, and the partitions that have too little of it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Node

from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.verdict import Verdict
from ptekit.exir_ext.wording import readable_size

# A partition with what enters it and what leaves it.
Crossing = tuple[list[Node], tuple[list[Node], list[Node]]]
# They read only what they write.
_PICKING = (aten.gather.default, aten.index.Tensor, aten.index_select.default, aten.embedding.default)


def _elements(shape: Iterable[Any]) -> int:
    # A size with no bound stops the export later, with its cause.
    return math.prod(upper_bound(size) or 0 for size in shape)


def bytes_of(nodes: Iterable[Node]) -> int:
    return sum(_elements(x.shape) * x.element_size() for node in nodes for x in tensors_of(node))


def multiplications(node: Node) -> int:
    """Of a product, a convolution or attention, at the upper bounds. 0 for any other call."""
    op, written = aten_op(node), sum(_elements(x.shape) for x in tensors_of(node)[:1])
    if op in (aten.bmm.default, aten.mm.default, aten.matmul.default, aten.linear.default):
        return written * _elements(first_input(node).meta["val"].shape[-1:])
    if op is aten.addmm.default:
        return written * _elements(arguments(node)["mat1"].meta["val"].shape[-1:])
    if op is aten.scaled_dot_product_attention.default:
        return 2 * written * _elements(arguments(node)["key"].meta["val"].shape[-2:-1])
    if not (layer := layer_of(node)) or layer.kind is LayerKind.TABLE:
        return 0
    shape = layer.weight.meta["val"].shape
    return written * _elements(shape) // shape[layer.is_transposed]


def _work(node: Node) -> int:
    if is_getitem(node):
        return 0
    largest = max(
        (_elements(x.shape) for each in (node, *node.all_input_nodes) for x in tensors_of(each)), default=0
    )
    is_picked = getattr(aten_op(node), "is_view", False) or aten_op(node) in _PICKING
    return multiplications(node) or (
        sum(_elements(x.shape) for x in tensors_of(node)) if is_picked else largest
    )


def not_worth_crossing(crossings: Sequence[Crossing], cost_of: Callable[[int], int]) -> dict[Node, Verdict]:
    """A program in which no partition pays is too small for any of this to matter, and stays as it is."""
    refused, pays = dict[Node, Verdict](), False
    for nodes, (entering, leaving) in crossings:
        size, work = bytes_of((*entering, *leaving)), sum(map(_work, nodes))
        if work >= cost_of(size) or any(aten_op(node) in DEFINITIONS for node in nodes):
            pays = True
            continue
        reason = (
            f"its partition has too little work to pay for moving {readable_size(size)} "
            "(keep_small_partitions=True keeps it)"
        )
        refused |= dict.fromkeys(nodes, Verdict(False, reason))
    return refused if pays else {}
