"""Most of ExecuTorch's CPU kernels fail unless all of their tensors lie in memory in the same order."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.torch_internals import (
    computing_shapes,
    fake_mode_of,
    is_contiguous,
    set_inputs_and_outputs,
)

# Besides those that work element by element.
_STRICT = (aten.cumsum.default, aten.addmm.default, aten.mm.default, aten.bmm.default, aten.cat.default)


def store_densely(program: ExportedProgram) -> None:
    """Makes weights contiguous, and inputs unless they are channels-last. The next trace carries it on."""
    weights, specs = programs.weights(program), programs.input_specs(program)
    dense = {}
    for node, spec in specs.items():
        value = node.meta.get("val")
        if (
            isinstance(value, torch.Tensor)
            and not is_contiguous(value)
            and (node in weights or not _is_channels_last(value))
        ):
            with computing_shapes(fake_mode_of([value])):
                node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
            node.meta.pop("tensor_meta", None)
            if node in weights:
                dense[spec.target] = _contiguous(weights[node])
    if dense:
        state_dict, constants = (
            {name: dense.get(name, value) for name, value in stored.items()}
            for stored in (program.state_dict, program.constants)
        )
        set_inputs_and_outputs(program, program.graph_signature, state_dict, constants)


def mixes_orders(node: Node) -> bool:
    """For a call of an edge program that stays on the CPU."""
    op = aten_op(node)
    if not (torch.Tag.pointwise in getattr(op, "tags", ()) or op in _STRICT) or op is aten.clone.default:
        return False
    tensors = [x for each in (node, *node.all_input_nodes) for x in programs.tensors_of(each) if x.dim() > 1]
    return not (all(map(is_contiguous, tensors)) or all(map(_is_channels_last, tensors)))


def require_one_order(nodes: Iterable[Node]) -> None:
    for node in filter(mixes_orders, nodes):
        raise PtekitError(
            f"{describe(node)} would run on the CPU with tensors in different memory orders, which its "
            "kernel refuses. Use ptekit.lower, or make the weights and the example inputs contiguous"
        )


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() in (4, 5) and is_contiguous(x.permute(0, *range(2, x.dim()), 1))


def _contiguous(weight: torch.Tensor) -> torch.Tensor:
    dense = weight.detach().contiguous()
    return (
        torch.nn.Parameter(dense, weight.requires_grad) if isinstance(weight, torch.nn.Parameter) else dense
    )
