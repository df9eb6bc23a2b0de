"""Finds, at export, the CPU operators that the runtime would fail to load."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from executorch.exir.operator.convert import to_out_variant
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import unwrap_edge_operator
from ptekit.exir_ext.graph.decompose import WHY_WHOLE, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.fallbacks import fallback_decomposition, pieces
from ptekit.exir_ext.graph.programs import graphs, tensors_of
from ptekit.exir_ext.graph.provenance import describe, marked
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.torch_internals import is_erased

_DEEPEST = 3


def check_cpu_operators(edge_program: ExportedProgram, library: Callable[[], KernelLibrary]) -> None:
    """By name, while nodes still know their source lines. Keys are checked on the finished program."""
    missing = [
        node
        for graph in graphs(edge_program)
        for node in graph.nodes
        if tensors_of(node) and (name := _kernel_name(node.target)) and name not in library()
    ]
    if missing:
        calls = "".join(f"\n  {call}" for call in dict.fromkeys(map(_describe_missing, missing)))
        raise PtekitError(
            f"no backend takes these operators, and ExecuTorch's runtime has no CPU kernel for them:{calls}\n"
            "If you have kernels of your own, name their YAML file with --yaml, or kernel_yaml in Python."
        )


def _describe_missing(node: Node) -> str:
    cause = marked(node, WHY_WHOLE)
    return f"{describe(node)}: {cause}" if cause else describe(node)


def _kernel_name(target: Any) -> str | None:
    op = unwrap_edge_operator(target)
    # The edge dialect has a copy in the place of each view.
    if not isinstance(op, OpOverload) or op.is_view:
        return None
    if op.namespace == "quantized_decomposed":
        # It tells PyTorch of their `out` forms.
        import_module("executorch.kernels.quantized")
    try:
        # Kernels write into memory that the program plans, so it is an operator's `out` form that they have.
        return (to_out_variant(op)[0] if target is op else target.to_out_variant()).name()
    except RuntimeError:
        return op.name()


def replace_calls_without_kernels(program: ExportedProgram, library: Callable[[], KernelLibrary]) -> bool:
    """For a functional ATen program. Each gets another form, if that has kernels. Says whether any did."""

    def has_kernel(node: Node) -> bool:
        # Some ATen operators have overloads that confuse this lookup. It is the edge program's that counts.
        with suppress(AssertionError):
            return not (tensors_of(node) and (name := _kernel_name(node.target))) or name in library()
        return True

    def form_for(node: Node, depth: int) -> GraphModule | None:
        traced = fallback_decomposition(node) if depth else None
        return (
            traced
            if traced and all(has_kernel(each) or form_for(each, depth - 1) for each in pieces(traced))
            else None
        )

    editor, pending = None, list(program.graph.nodes)
    while pending:
        if (
            not is_erased(node := pending.pop())
            and not has_kernel(node)
            and (traced := form_for(node, _DEEPEST))
        ):
            pending += inline(editor := editor or Editor(program), node, traced)
    if editor:
        editor.commit()
    return editor is not None
