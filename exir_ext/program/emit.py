"""Turns programs that have their delegates in place into an ExecuTorch program."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.sym_util import eval_shape_upper_bound
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import TreeSpec, tree_structure, treespec_dumps

from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.checks.anchors import return_anchored
from ptekit.exir_ext.checks.assembly import insert_checks
from ptekit.exir_ext.checks.kinds import Check, inputs_read
from ptekit.exir_ext.checks.terms import Source
from ptekit.exir_ext.device import executorch_config
from ptekit.exir_ext.executorch_internals import (
    add_named_data,
    convert_to_edge,
    renumber_instructions,
    serialize_again,
    unchecked_edge_config,
)
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.kernels import KernelLibrary, Needs
from ptekit.exir_ext.patches.data_sizes import data_sizes_kept
from ptekit.exir_ext.program.branches import copy_results_of_branches, outline_branches
from ptekit.exir_ext.program.cpu_kernels import check_cpu_operators
from ptekit.exir_ext.pte.checks import checks_record
from ptekit.exir_ext.safeguards.dim_orders import mixes_orders
from ptekit.exir_ext.safeguards.size_arithmetic import keep_python_arithmetic
from ptekit.exir_ext.safeguards.tensors import check_strided_reads, check_tensors
from ptekit.exir_ext.torch_internals import forget_traced_calls, is_contiguous

_SAVED_HANDLE = "ptekit_saved_handle"


# Otherwise the emitter refuses tensors that would record gradients.
@torch.no_grad()
@data_sizes_kept()
def emit(
    methods: Mapping[str, ExportedProgram],
    constant_methods: Mapping[str, Any] | None,
    io: str,
    kernels: Callable[[], KernelLibrary],
    named_data: Mapping[str, bytes],
    checks: Mapping[str, Sequence[Check]],
) -> ExecutorchProgramManager:
    """Emits edge programs, which have their delegates in place, as one ExecuTorch program with its checks.

    `kernels` returns the library of CPU kernels, and is called only if the program needs one.
    """
    returned = {}
    for method, edge in methods.items():
        keep_python_arithmetic(edge)
        on_device = inputs_read(checks[method]) if io == "device" else []
        returned[method] = return_anchored(edge, on_device, copies=io == "device")
        _flatten_unnamed_containers(edge)
        _make_inputs_contiguous(edge)
        outline_branches(edge)
        copy_results_of_branches(edge)
        check_cpu_operators(edge, kernels)
        check_tensors(edge)
        programs.keep_initial_values(edge)
    config = executorch_config(io, remove_view_copy=all(map(_views_can_share_memory, methods.values())))
    constant_methods = dict(constant_methods) if constant_methods else None
    with warnings.catch_warnings():
        # This warning says that initial values are dropped, even when they are kept.
        warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
        manager = EdgeProgramManager(dict(methods), constant_methods, unchecked_edge_config())
        add_named_data(manager, named_data)
        program = manager.to_executorch(config)
    if any(checks.values()):
        _add_checks(program, config, checks, returned)
    # Otherwise PyTorch's record of traced calls would keep each delegate alive, with its weights.
    forget_traced_calls(LoweredBackendModule)
    for method in methods:
        record_stage(f"{method}-emitted", program.exported_program(method))
    needs = Needs.of_programs([program.executorch_program])
    if needs.operators:
        needs.check(kernels())
    return program


def set_constant_text(program: ExecutorchProgramManager, method: str, text: str) -> None:
    """Replaces the string that a constant method of an emitted program returns."""
    (plan,) = (plan for plan in program.executorch_program.execution_plan if plan.name == method)
    plan.values[plan.outputs[0]].val.string_val = text
    serialize_again(program, executorch_config(), {})


def _add_checks(
    program: ExecutorchProgramManager,
    config: ExecutorchBackendConfig,
    checks: Mapping[str, Sequence[Check]],
    returned: Mapping[str, Sequence[Source]],
) -> None:
    """Inserts the checks' instructions into the emitted program, and serializes it again."""
    placed = {}
    for plan in program.executorch_program.execution_plan:
        if checks.get(plan.name):
            placed[plan.name], numbers = insert_checks(plan, checks[plan.name], returned[plan.name])
            renumber_instructions(program, plan.name, numbers)
    serialize_again(program, config, checks_record(placed))


def _flatten_unnamed_containers(edge: ExportedProgram) -> None:
    """Declares inputs or outputs as a flat tuple if their containers cannot be serialized.

    ExecuTorch stores the pytree specs of both, and fails on an unregistered container such as a named tuple.
    """
    signature = edge.module_call_graph[0].signature
    if not signature:
        return
    if not _is_serializable(signature.in_spec):
        args = (0,) * signature.in_spec.num_leaves
        signature.in_spec = tree_structure((args, {}))
    if not _is_serializable(signature.out_spec):
        signature.out_spec = tree_structure((0,) * signature.out_spec.num_leaves)


def _is_serializable(spec: TreeSpec) -> bool:
    try:
        treespec_dumps(spec)
    except NotImplementedError:
        return False
    return True


def _views_can_share_memory(edge: ExportedProgram) -> bool:
    """Says whether every view can share its base's planned memory.

    With sizes such as n and 20 // n, the upper bound of a view can be larger than that of its base. And a
    tensor that enters or leaves control flow need not lie in the memory that is planned for it.
    """
    views = [
        node for graph in programs.graphs(edge) for node in graph.nodes if aten_op(node) is aten.view.default
    ]
    if any(_crosses_control_flow(edge, first_input(view)) for view in views):
        return False
    return all(_largest_size(view) <= _largest_size(first_input(view)) for view in views)


def _crosses_control_flow(edge: ExportedProgram, node: Node) -> bool:
    """Says whether a node is an operand of a branch or a loop, as seen from inside, or a result of one."""
    if node.op == "placeholder":
        return node.graph is not edge.graph
    call = first_input(node).target if is_getitem(node) else None
    return isinstance(call, HigherOrderOperator) and call is not executorch_call_delegate


def _largest_size(node: Node) -> int:
    return math.prod(eval_shape_upper_bound(node.meta["val"].shape))


@torch.no_grad()
@data_sizes_kept()
def to_edge_dialect(program: ExportedProgram) -> ExportedProgram:
    """Converts a functional ATen program without decomposing it again. `program` is consumed."""
    check_strided_reads(program)
    keep_python_arithmetic(program)
    # The conversion assigns new debug handles, but the delegates' maps hold the old ones.
    for node in program.graph.nodes:
        node.meta[_SAVED_HANDLE] = node.meta.get("debug_handle")
    try:
        edge = convert_to_edge(program)
    except Exception:
        # Some operators without a kernel make the conversion fail. The missing kernel is the better message.
        check_cpu_operators(program, KernelLibrary.shipped)
        raise
    for node in edge.graph.nodes:
        if handle := node.meta.pop(_SAVED_HANDLE, None):
            node.meta["debug_handle"] = handle
    return edge


def _make_inputs_contiguous(edge: ExportedProgram) -> None:
    """Copies each non-contiguous input of a delegate, such as a channels-last one, to a contiguous tensor.

    A delegate reads its inputs' memory without regard to strides. The tensor's other users get the copy too,
    since CPU kernels refuse to mix its dim order with that of the delegate's results. If CPU calls mix dim
    orders anyway, all calls get contiguous tensors.
    """
    calls = edge.graph.find_nodes(op="call_function", target=executorch_call_delegate)
    if any(map(mixes_orders, edge.graph.nodes)):
        calls = [node for node in edge.graph.nodes if node.op == "call_function"]
    operands = dict.fromkeys(operand for call in calls for operand in call.all_input_nodes)
    strided = list(filter(_is_strided_tensor, operands))
    if not strided:
        return
    editor = Editor(edge)
    position = {node: index for index, node in enumerate(edge.graph.nodes)}
    for tensor in strided:
        users = sorted((user for user in tensor.users if user.op != "output"), key=position.__getitem__)
        contiguous_order = list(range(tensor.meta["val"].dim()))
        copy = editor.call(
            users[0], torch.ops.dim_order_ops._to_dim_order_copy.default, tensor, dim_order=contiguous_order
        )
        for user in users:
            user.replace_input_with(tensor, copy)
    editor.commit()


def _is_strided_tensor(node: Node) -> bool:
    value = node.meta.get("val")
    return torch.is_tensor(value) and not is_contiguous(value)
