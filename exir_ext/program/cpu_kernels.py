"""Finds, at export, the CPU operators that the runtime would fail to load."""

from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from executorch.exir.operator.convert import to_out_variant
from torch._ops import OpOverload
from torch.export import ExportedProgram

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import is_built_into_runtime, unwrap_edge_operator
from ptekit.exir_ext.graph.programs import graphs, tensors_of
from ptekit.exir_ext.graph.provenance import describe

_KERNEL_LISTS = ("portable/functions.yaml", "portable/custom_ops.yaml", "quantized/quantized.yaml")


def check_cpu_kernels(edge_program: ExportedProgram) -> None:
    missing = [
        node
        for graph in graphs(edge_program)
        for node in graph.nodes
        if node.op == "call_function" and tensors_of(node) and not _has_kernel(node.target)
    ]
    if missing:
        calls = "".join(f"\n  {call}" for call in dict.fromkeys(map(describe, missing)))
        raise PtekitError(
            f"no backend takes these operators, and ExecuTorch's runtime has no CPU kernel for them:{calls}"
        )


def _has_kernel(target: Any) -> bool:
    op = unwrap_edge_operator(target)
    if not isinstance(op, OpOverload) or is_built_into_runtime(op):
        return True
    try:
        # Kernels write into memory that the program plans, so it is an operator's `out` form that they have.
        with_out = to_out_variant(op)[0] if target is op else target.to_out_variant()
    except RuntimeError:
        with_out = op
    return with_out.name() in _kernel_names()


@cache
def _kernel_names() -> frozenset[str]:
    """The operators of the kernel libraries that ExecuTorch ships, as `aten::add.out`."""
    folder = files("executorch.kernels.portable").joinpath("..")
    entries = [entry for name in _KERNEL_LISTS for entry in yaml.safe_load(folder.joinpath(name).read_text())]
    names = [(entry.get("op") or entry["func"]).partition("(")[0] for entry in entries]
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)
