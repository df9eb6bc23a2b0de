"""Rewrites the calls that ExecuTorch's CPU kernels get wrong, and refuses those that cannot be rewritten."""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.traceback import annotate, preserve_node_meta

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import domain_of
from ptekit.exir_ext.graph.decompose import (
    decompose_data_dependent,
    decomposition_of,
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

# The key of the mark that says why a call, or the call that it was decomposed from, must run on the CPU.
_CPU_REASON = "ptekit_stays_on_the_cpu"


def fix_cpu_calls(program: ExportedProgram, reason_for_cpu: Callable[[Node], str | None]) -> None:
    """Rewrites, in a functional ATen program, each CPU call whose kernel has a known fault.

    `reason_for_cpu` returns None for a call that a delegate takes.
    """
    decompose_data_dependent(program)
    _fix_control_flow(program)
    get_editor = cache(lambda: Editor(program))
    if _fix_graph(program.graph, get_editor, reason_for_cpu):
        get_editor().commit()


def _fix_control_flow(program: ExportedProgram) -> None:
    """Rewrites the faulty calls in the bodies of control flow, all of which runs on the CPU."""
    for name, shared in list(program.graph_module.named_children()):
        if not any(_has_fault(node) for body in _graph_modules(shared) for node in body.graph.nodes):
            continue
        # The bodies are shared with the original program, which must not change.
        copied = copy.deepcopy(shared)
        setattr(program.graph_module, name, copied)
        for body in _graph_modules(copied):
            get_editor = partial(Editor(program).within, body.graph)
            _fix_graph(body.graph, get_editor, lambda _: "it is inside control flow")
            body.recompile()


def _graph_modules(root: torch.nn.Module) -> list[GraphModule]:
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def _fix_graph(
    graph: Graph, get_editor: Callable[[], Editor], reason_for_cpu: Callable[[Node], str | None]
) -> bool:
    """Rewrites a graph's faulty CPU calls, and says whether there were any.

    An editor is slow to create, so `get_editor` is called only for such a call.
    """
    pending = [node for node in reversed(graph.nodes) if node.op == "call_function"]
    is_changed = False
    while pending:
        node = pending.pop()
        if is_erased(node) or not _has_fault(node):
            continue
        if reason := reason_kept_on_cpu(node) or reason_for_cpu(node):
            keep_on_cpu(node, reason)
            pending += reversed(_fix_call(get_editor(), node))
            is_changed = True
    return is_changed


def keep_on_cpu(node: Node, reason: str) -> None:
    """Marks a call so that no backend takes it, or any part of its decomposition."""
    mark(node, _CPU_REASON, reason)


@contextmanager
def traced_for_cpu(reason: str) -> Iterator[None]:
    """Does as `keep_on_cpu` with each call that is traced within the block."""
    with preserve_node_meta(), annotate({_CPU_REASON: reason}):
        yield


def reason_kept_on_cpu(node: Node) -> str | None:
    """Returns the reason that was given to `keep_on_cpu` for a call, if any.

    A delegate could run the replacement of a faulty call, but with less precision than the replacement needs.
    """
    return marked(node, _CPU_REASON)


def refuse_remaining_faults(program: ExportedProgram, delegated: Container[Node] = ()) -> None:
    """Raises if a call that stays on the CPU would fail there, or might be wrong."""
    for graph in programs.graphs(program):
        for node in graph.nodes:
            fault = None if node in delegated else fault_of(node)
            if fault is None or _operands_avoid_fault(program, node, fault):
                continue
            is_fixable = fault.replacement or aten_op(node) is aten.nonzero.default
            hint = ". ptekit.lower and to_edge_transform_and_lower avoid this" if is_fixable else ""
            raise PtekitError(f"{describe(node)}: {fault.description}{hint}")


def _operands_avoid_fault(program: ExportedProgram, node: Node, fault: KernelFault) -> bool:
    """Says whether a call's operands provably lie in the range where its kernel is correct."""
    if fault.correct_within is None:
        return False
    intervals = Intervals(programs.constants(program), domain_of(program))
    return all(intervals(operand) <= fault.correct_within for operand in node.args)


def _has_fault(node: Node) -> bool:
    """Says whether a call has a kernel fault, or will have one after ExecuTorch has decomposed it."""
    if fault_of(node):
        return True
    if not is_decomposable(aten_op(node)) or programs.depends_on_data(node):
        return False
    # Tracing is slow, so it is skipped for a call that has nothing in common with any fault.
    may_be_non_blocking = node.kwargs.get("non_blocking") or any(arg is True for arg in node.args)
    if not may_be_non_blocking and all(map(torch.is_floating_point, programs.tensors_around(node))):
        return False
    traced = decomposition_of(node, fully=True)
    return bool(traced and any(map(fault_of, traced.graph.nodes)))


def _fix_call(editor: Editor, node: Node) -> list[Node]:
    """Replaces a faulty call if it can, and returns the new calls, which may have faults of their own."""
    if aten_op(node) is aten.nonzero.default:
        _flatten_nonzero(editor, node)
        return []
    fault = fault_of(node)
    if fault is None:
        # The fault is in a part of the decomposition.
        traced = decomposition_of(node, fully=True)
    elif fault.replacement:
        traced = _trace_replacement(node, fault.replacement)
    else:
        traced = None
    return inline(editor, node, traced) if traced else []


def _trace_replacement(node: Node, replacement: Callable[..., Any]) -> GraphModule:
    op = aten_op(node)
    dtype = programs.tensors_of(node)[0].dtype
    names = list(arguments(node))
    defaults = {name: value for name, value in arguments(node).items() if not isinstance(value, Node)}

    def call(*args: Any, **kwargs: Any) -> Any:
        by_name = defaults | dict(zip(names, args, strict=False)) | kwargs
        return replacement(op, dtype, **by_name)

    return trace(node, call, decompositions=core_decompositions(), functional=True)


def _flatten_nonzero(editor: Editor, node: Node) -> None:
    """Takes `nonzero` of the flattened tensor, and converts each flat position to coordinates.

    The result then has one column, which is the same in row-major and in column-major order.
    """
    x = first_input(node)
    users = list(node.users)
    following = node.next
    dense = editor.call(node, aten.clone.default, x, memory_format=torch.contiguous_format)
    node.args = (editor.call(node, aten.view.default, dense, [-1]),)
    with computing_shapes(editor.fake_mode):
        node.meta["val"] = torch.empty((node.meta["val"].shape[0], 1), dtype=torch.int64)

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        inserted = editor.call(following, op, *args, **kwargs)
        inherit(inserted, node)
        return inserted

    shape = x.meta["val"].shape
    positions = call(aten.view.default, node, [-1])
    inner_coordinates: list[Node] = []
    for axis in reversed(range(1, len(shape))):
        size = shape[axis] if isinstance(shape[axis], int) else call(aten.sym_size.int, x, axis)
        length = call(aten.full.default, [1], size, dtype=torch.int64)
        quotient = call(aten.div.Tensor_mode, positions, length, rounding_mode="floor")
        remainder = call(aten.sub.Tensor, positions, call(aten.mul.Tensor, quotient, length))
        inner_coordinates.insert(0, remainder)
        positions = quotient
    columns = [call(aten.view.default, column, [-1, 1]) for column in (positions, *inner_coordinates)]
    coordinates = call(aten.cat.default, columns, 1)
    for user in users:
        user.replace_input_with(node, coordinates)
