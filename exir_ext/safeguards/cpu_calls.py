"""Lowers around the faults of ExecuTorch's CPU kernels, and refuses those that are left."""

import copy
from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import domain_of
from ptekit.exir_ext.graph.decompose import (
    decompose_data_dependent,
    definition,
    inline,
    is_decomposable,
    trace,
)
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import describe, inherit, mark, marked
from ptekit.exir_ext.intervals.analysis import Intervals
from ptekit.exir_ext.safeguards.kernel_faults import KernelFault, fault_of
from ptekit.exir_ext.torch_internals import computing_shapes, is_erased

# A mark: why the call that this one stands for is on the CPU.
_STAYS = "ptekit_stays_on_the_cpu"


def mend_cpu_calls(program: ExportedProgram, reason_for_cpu: Callable[[Node], str | None]) -> None:
    """For a functional ATen program. `reason_for_cpu` is None for a call that a delegate takes."""
    if any(
        node.meta.get("unbacked_bindings") and is_decomposable(aten_op(node)) for node in program.graph.nodes
    ):
        decompose_data_dependent(program)
    _mend_bodies(program)
    editor_of = cache(lambda: Editor(program))
    if _mend_all(program.graph, editor_of, reason_for_cpu):
        editor_of().commit()


def _mend_bodies(program: ExportedProgram) -> None:
    """Control flow is all on the CPU. Its bodies are shared with the original program, so they are copied."""
    for name, shared in list(program.graph_module.named_children()):
        modules = (module for module in shared.modules() if isinstance(module, GraphModule))
        if any(_has_fault(node) for module in modules for node in module.graph.nodes):
            setattr(program.graph_module, name, own := copy.deepcopy(shared))
            for body in (module for module in own.modules() if isinstance(module, GraphModule)):
                editor_of = partial(Editor(program).within, body.graph)
                _mend_all(body.graph, editor_of, lambda _: "it is inside control flow")
                body.recompile()


def _mend_all(
    graph: Graph, editor_of: Callable[[], Editor], reason_for_cpu: Callable[[Node], str | None]
) -> bool:
    """Says whether it changed anything. An editor is slow to make, so it is asked for only then."""
    pending = [node for node in reversed(graph.nodes) if node.op == "call_function"]
    is_changed = False
    while pending:
        node = pending.pop()
        if is_erased(node) or not _has_fault(node):
            continue
        if reason := reason_to_stay(node) or reason_for_cpu(node):
            keep_on_cpu(node, reason)
            pending += reversed(_mend(editor_of(), node))
            is_changed = True
    return is_changed


def keep_on_cpu(node: Node, reason: str) -> None:
    """No backend then takes the call, or any piece of it."""
    mark(node, _STAYS, reason)


def reason_to_stay(node: Node) -> str | None:
    """A delegate might take the pieces of a mended call, but with less precision than they were made for."""
    return marked(node, _STAYS)


def refuse_remaining_faults(program: ExportedProgram, delegated: Container[Node] = ()) -> None:
    """Raises if a call that stays on the CPU would fail there, or might be wrong."""
    for node in (node for graph in programs.graphs(program) for node in graph.nodes):
        if node not in delegated and (fault := fault_of(node)) and not _is_spared(program, node, fault):
            is_mendable = fault.instead or aten_op(node) is aten.nonzero.default
            hint = ". ptekit.lower and to_edge_transform_and_lower avoid this" if is_mendable else ""
            raise PtekitError(f"{describe(node)}: {fault.description}{hint}")


def _is_spared(program: ExportedProgram, node: Node, fault: KernelFault) -> bool:
    """Says whether a call's operands are shown to keep clear of its kernel's fault."""
    if fault.right_within is None:
        return False
    intervals = Intervals(programs.constants(program), domain_of(program))
    return all(intervals(operand) <= fault.right_within for operand in node.args)


def _has_fault(node: Node) -> bool:
    """Or one of its pieces will, once ExecuTorch has decomposed it."""
    if fault_of(node):
        return True
    if not is_decomposable(aten_op(node)) or programs.depends_on_data(node):
        return False
    tensors = (x for each in (node, *node.all_input_nodes) for x in programs.tensors_of(each))
    # Tracing is slow, and these are what all faults have.
    if (
        node.kwargs.get("non_blocking")
        or any(arg is True for arg in node.args)
        or not all(map(torch.is_floating_point, tensors))
    ):
        traced = definition(node, fully=True)
        return bool(traced and any(map(fault_of, traced.graph.nodes)))
    return False


def _mend(editor: Editor, node: Node) -> list[Node]:
    """Returns the new calls, which may have faults of their own."""
    op, fault = aten_op(node), fault_of(node)
    if op is aten.nonzero.default:
        _find_nonzero_in_one_row(editor, node)
        return []
    if fault is None:
        traced = definition(node, fully=True)
    elif instead := fault.instead:
        names, dtype = list(arguments(node)), programs.tensors_of(node)[0].dtype
        defaults = {name: value for name, value in arguments(node).items() if not isinstance(value, Node)}

        def call(*args: Any, **kwargs: Any) -> Any:
            return instead(op, dtype, **defaults | dict(zip(names, args, strict=False)) | kwargs)

        traced = trace(node, call, decompositions=core_decompositions(), functional=True)
    else:
        traced = None
    return inline(editor, node, traced) if traced else []


def _find_nonzero_in_one_row(editor: Editor, node: Node) -> None:
    """A single column is the same in either order. Its positions are then taken apart into coordinates."""
    x, readers, after = first_input(node), list(node.users), node.next
    dense = editor.call(node, aten.clone.default, x, memory_format=torch.contiguous_format)
    node.args = (editor.call(node, aten.view.default, dense, [-1]),)
    with computing_shapes(editor.fake_mode):
        node.meta["val"] = torch.empty((node.meta["val"].shape[0], 1), dtype=torch.int64)

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        inherit(made := editor.call(after, op, *args, **kwargs), node)
        return made

    rest, columns = call(aten.view.default, node, [-1]), []
    for axis, size in reversed(list(enumerate(x.meta["val"].shape))[1:]):
        length = call(
            aten.full.default,
            [1],
            size if isinstance(size, int) else call(aten.sym_size.int, x, axis),
            dtype=torch.int64,
        )
        quotient = call(aten.div.Tensor_mode, rest, length, rounding_mode="floor")
        columns.append(call(aten.sub.Tensor, rest, call(aten.mul.Tensor, quotient, length)))
        rest = quotient
    coordinates = call(
        aten.cat.default, [call(aten.view.default, each, [-1, 1]) for each in (rest, *reversed(columns))], 1
    )
    for reader in readers:
        reader.replace_input_with(node, coordinates)
