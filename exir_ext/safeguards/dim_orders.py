"""Keeps tensors in one memory order, since most of ExecuTorch's CPU kernels fail on a mix of orders."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.programs import tensors_around
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.torch_internals import (
    computing_shapes,
    fake_mode_of,
    is_contiguous,
    set_inputs_and_outputs,
)

# The kernels that need one order, besides the elementwise ones.
_NEED_ONE_ORDER = (
    aten.cumsum.default,
    aten.addmm.default,
    aten.mm.default,
    aten.bmm.default,
    aten.cat.default,
)


def store_densely(program: ExportedProgram) -> None:
    """Makes weights contiguous, and inputs too unless they are channels-last.

    The next trace propagates the new strides through the graph.
    """
    weights = programs.weights(program)
    dense = {}
    for node, spec in programs.input_specs(program).items():
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or is_contiguous(value):
            continue
        if node not in weights and _is_channels_last(value):
            continue
        with computing_shapes(fake_mode_of([value])):
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
        node.meta.pop("tensor_meta", None)
        if node in weights:
            dense[spec.target] = _contiguous(weights[node])
    if dense:
        state_dict = {name: dense.get(name, value) for name, value in program.state_dict.items()}
        constants = {name: dense.get(name, value) for name, value in program.constants.items()}
        set_inputs_and_outputs(program, program.graph_signature, state_dict, constants)


def mixes_orders(node: Node) -> bool:
    """Says whether a CPU call of an edge program would fail because its tensors' orders differ."""
    op = aten_op(node)
    needs_one_order = torch.Tag.pointwise in getattr(op, "tags", ()) or op in _NEED_ONE_ORDER
    if not needs_one_order or op is aten.clone.default:
        return False
    tensors = [tensor for tensor in tensors_around(node) if tensor.dim() > 1]
    return not (all(map(is_contiguous, tensors)) or all(map(_is_channels_last, tensors)))


def require_one_order(nodes: Iterable[Node]) -> None:
    """Raises if one of these CPU calls mixes memory orders."""
    for node in filter(mixes_orders, nodes):
        raise PtekitError(
            f"{describe(node)} would run on the CPU with tensors in different memory orders, which its "
            "kernel refuses. Use ptekit.lower, or make the weights and the example inputs contiguous"
        )


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() in (4, 5) and is_contiguous(x.permute(0, *range(2, x.dim()), 1))


def _contiguous(weight: torch.Tensor) -> torch.Tensor:
    dense = weight.detach().contiguous()
    if isinstance(weight, torch.nn.Parameter):
        return torch.nn.Parameter(dense, weight.requires_grad)
    return dense
