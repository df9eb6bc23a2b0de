"""Finds, at export time, the CPU operators that have no kernel, and decomposes those that it can."""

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
from ptekit.exir_ext.graph.branches import cond
from ptekit.exir_ext.graph.decompose import WHY_NOT_DECOMPOSED, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.fallbacks import calls_in, fallback_decomposition
from ptekit.exir_ext.graph.programs import graphs, tensors_of
from ptekit.exir_ext.graph.provenance import describe, marked
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.torch_internals import is_erased

# A fallback decomposition may need further ones, down to this many levels.
_MAX_DEPTH = 3


def check_cpu_operators(edge_program: ExportedProgram, library: Callable[[], KernelLibrary]) -> None:
    """Raises an error that lists the CPU calls whose operator has no kernel.

    This checks only operators' names, while nodes still know their source lines. Kernel keys are checked on
    the finished program.
    """
    missing = [node for graph in graphs(edge_program) for node in graph.nodes if _lacks_kernel(node, library)]
    if missing:
        calls = "".join(f"\n  {call}" for call in dict.fromkeys(map(_describe_missing, missing)))
        raise PtekitError(
            f"no backend takes these operators, and ExecuTorch's runtime has no CPU kernel for them:{calls}\n"
            "If you have kernels of your own, name their YAML file with --yaml, or kernel_yaml in Python."
        )


def _describe_missing(node: Node) -> str:
    cause = marked(node, WHY_NOT_DECOMPOSED)
    return f"{describe(node)}: {cause}" if cause else describe(node)


def _lacks_kernel(node: Node, library: Callable[[], KernelLibrary]) -> bool:
    name = _kernel_name(node.target) if tensors_of(node) else None
    return name is not None and name not in library()


def _kernel_name(target: Any) -> str | None:
    """Returns the name under which the runtime looks up a call's kernel, or None if it needs none."""
    op = unwrap_edge_operator(target)
    # The edge dialect has a copy in the place of each view, and a `cond` becomes jumps.
    if not isinstance(op, OpOverload) or op.is_view or op is cond:
        return None
    if op.namespace == "quantized_decomposed":
        # This import registers the operators' out variants with PyTorch.
        import_module("executorch.kernels.quantized")
    try:
        # Kernels write into memory that the program plans, so they implement an operator's out variant.
        is_edge_operator = target is not op
        out_variant = target.to_out_variant() if is_edge_operator else to_out_variant(op)[0]
        return out_variant.name()
    except RuntimeError:
        return op.name()


def replace_calls_without_kernels(program: ExportedProgram, library: Callable[[], KernelLibrary]) -> bool:
    """Decomposes each call without a CPU kernel whose fallback decomposition has kernels.

    The program must be functional and in the ATen dialect. Says whether any call was replaced.
    """

    def has_kernel(node: Node) -> bool:
        # Some ATen operators have overloads that confuse this lookup. The edge program is checked anyway.
        with suppress(AssertionError):
            return not _lacks_kernel(node, library)
        return True

    def runnable_decomposition(node: Node, depth: int) -> GraphModule | None:
        traced = fallback_decomposition(node) if depth else None
        if traced and all(
            has_kernel(call) or runnable_decomposition(call, depth - 1) for call in calls_in(traced)
        ):
            return traced
        return None

    editor = None
    pending = list(program.graph.nodes)
    while pending:
        node = pending.pop()
        if is_erased(node) or has_kernel(node):
            continue
        if traced := runnable_decomposition(node, _MAX_DEPTH):
            editor = editor or Editor(program)
            pending += inline(editor, node, traced)
    if editor:
        editor.commit()
    return editor is not None
