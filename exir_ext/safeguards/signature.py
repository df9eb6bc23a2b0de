"""Checks a method's inputs and calls for what a file would treat differently from the model."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, used_results
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.safeguards.tensors import check_rank

_FLASH_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def check_signature(program: ExportedProgram) -> list[str]:
    """Raises for what the runtime would refuse or get wrong, and returns warnings about the rest."""
    warnings = []
    for node, spec in programs.input_specs(program).items():
        check_rank(node)
        if spec.kind == InputKind.USER_INPUT and isinstance(node.meta.get("val"), torch.SymInt):
            raise PtekitError(
                f"input {node.name} is a dynamic number, and ExecuTorch's runtime takes only the one that "
                "was traced. Pass a tensor, and use its size or its .item()"
            )
        if isinstance(spec.arg, ConstantArgument) and spec.arg.value is not None:
            warnings.append(
                f"input {node.name} is fixed at {spec.arg.value!r}, the value that was traced: "
                "pass a tensor to vary it"
            )
    for node in program.graph.find_nodes(op="call_function", target=_FLASH_ATTENTION):
        if used_results(node) - {0}:
            raise PtekitError(f"{describe(node)}: ExecuTorch's decomposition gives a wrong second result")
    if in_training := training_calls(program):
        warnings.append(f"{describe(in_training[0])} is traced as in training")
    return warnings


def training_calls(program: ExportedProgram) -> list[Node]:
    """Returns the calls that drop values at random, or that update running statistics."""
    nodes = (node for graph in programs.graphs(program) for node in graph.nodes)
    return [node for node in nodes if hasattr(aten_op(node), "is_view") and _is_training(arguments(node))]


def _is_training(args: dict[str, object]) -> bool:
    if args.get("train") or args.get("training") or args.get("use_input_stats"):
        return bool(args.get("p") or args.get("dropout") or args.get("running_mean") or args.get("lower"))
    return bool(args.get("dropout_p"))
