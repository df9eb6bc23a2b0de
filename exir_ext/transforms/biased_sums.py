"""Finds the calls that operate on a sum with a bias in it.

However close to zero such a sum comes, it is known only to within the rounding error of its bias. So a
function of it gains nothing from being accurate for tiny values.
"""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from ptekit.exir_ext.graph.operators import aten_op, family, first_input, is_getitem
from ptekit.exir_ext.torch_internals import is_fake
from ptekit.exir_ext.transforms.float_flow import MATMULS_AND_CONVOLUTIONS, float_inputs

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell"})
# A bias counts if some element reaches _SIZABLE, and no channel has been scaled down below _TINY.
_SIZABLE = 1e-2
_TINY = 1e-7


def biased_sums(graph: Graph, constants: Mapping[Node, torch.Tensor]) -> set[Node]:
    """Returns the layers that have a bias, and the calls that keep the scale of their results."""
    biased: set[Node] = set()
    for node in graph.nodes:
        if family(node) in MATMULS_AND_CONVOLUTIONS | _RECURRENT:
            if any(
                _is_sizable_bias(constants[operand])
                for operand in node.all_input_nodes
                if operand in constants
            ):
                biased.add(node)
        elif not biased.isdisjoint(node.all_input_nodes) and _keeps_scale(node):
            biased.add(node)
    return biased


def _is_sizable_bias(constant: torch.Tensor) -> bool:
    if is_fake(constant) or constant.dim() != 1 or not constant.numel():
        return False
    return bool(constant.abs().max() >= _SIZABLE and constant.abs().min() >= _TINY)


def _is_gate(node: Node) -> bool:
    return family(node) == "sigmoid" or (family(node) == "slice" and _is_gate(first_input(node)))


def _keeps_scale(node: Node) -> bool:
    if family(node) == "mul":
        # A product with a sigmoid is a gate, as in a recurrent cell that is written out.
        return any(map(_is_gate, float_inputs(node)))
    is_view = is_getitem(node) or getattr(aten_op(node), "is_view", False)
    return is_view or family(node) in ("add", "sub", "tanh", "elu", "erf")
