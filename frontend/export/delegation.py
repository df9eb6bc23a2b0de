"""The two flows that put delegates into ExportedPrograms: ptekit's direct flow, and ExecuTorch's standard."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import announce, record_stage
from ptekit.exir_ext.checks.finding import InputChecks
from ptekit.exir_ext.encodings.on_cpu import is_claimed, is_quantized, use_quantized_kernels
from ptekit.exir_ext.executorch_internals import unchecked_edge_config
from ptekit.exir_ext.graph.branches import inline_branches
from ptekit.exir_ext.graph.data_sizes import read_sizes_at_their_sources
from ptekit.exir_ext.graph.decompose import decompose_data_dependent, decompose_if_opaque, decompose_remaining
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten_op, display_name
from ptekit.exir_ext.graph.provenance import (
    approximations_of,
    assign_debug_handles,
    module_path,
    notes_of,
    source_line,
)
from ptekit.exir_ext.graph.state import name_state, state_names
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.exir_ext.partition.findings import Approximation
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.patches.data_sizes import data_sizes_kept
from ptekit.exir_ext.program.branches import gather_branches
from ptekit.exir_ext.program.cpu_kernels import replace_calls_without_kernels
from ptekit.exir_ext.program.emit import to_edge_dialect
from ptekit.exir_ext.program.splice import HELD_STATE, splice_delegates
from ptekit.exir_ext.program.suppression_loop import expand_suppression
from ptekit.exir_ext.safeguards.cpu_calls import fix_cpu_calls, reason_kept_on_cpu, refuse_remaining_faults
from ptekit.exir_ext.safeguards.dim_orders import store_densely
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.exir_ext.safeguards.sequences import decompose_sequence_operators
from ptekit.exir_ext.safeguards.sizes import keep_empty_tensors_on_cpu
from ptekit.exir_ext.safeguards.slices import clip_slices_explicitly
from ptekit.exir_ext.safeguards.tensors import require_bounded_sizes
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.transforms.masked_assignment import assign_through_masks
from ptekit.exir_ext.verdict import Verdict
from ptekit.frontend.export.handover import (
    hand_over_in_standard_flow,
    hand_over_quantized_calls,
    may_end_up_with,
)
from ptekit.frontend.export.stages import Pipeline, Stage

_CLAIMED = Verdict(True, "the backend has a quantized kernel for it")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection.

    Most objects that are made meanwhile stay alive, and each full collection walks all of PyTorch's.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def make_functional(
    methods: Mapping[str, ExportedProgram], *, inlines_branches: bool = False
) -> dict[str, ExportedProgram]:
    """Returns functionalized copies of the programs, which share the originals' weights.

    Without `inlines_branches`, all that is inside `torch.cond` stays on the CPU.
    """
    copies = {}
    for method, original in methods.items():
        announce(f"preparing {method}")
        record_stage(f"{method}-exported", original)
        copies[method] = functional_copy(original)
        _expose_data_dependence(copies[method], inlines_branches=inlines_branches)
    return copies


def _expose_data_dependence(program: ExportedProgram, *, inlines_branches: bool) -> None:
    """Rewrites what depends on values, so that as little as possible must stay on the CPU."""
    assign_through_masks(program, stays_on_cpu=reason_kept_on_cpu)
    decompose_data_dependent(program)
    if inlines_branches and inline_branches(program):
        # The branches' calls have not had these safeguards yet.
        clip_slices_explicitly(program)
        decompose_sequence_operators(program)
        keep_empty_tensors_on_cpu(program)
    editor = Editor(program)
    read_sizes_at_their_sources(editor)
    editor.commit()


@_collector_paused()
def delegate_directly(
    functional: Mapping[str, ExportedProgram],
    pipeline: Pipeline,
    kernels: Callable[[], KernelLibrary],
    checks: InputChecks,
    report: Report,
) -> dict[str, ExportedProgram]:
    """Returns the programs in the edge dialect, with their delegates.

    This flow partitions before operators are decomposed, and retraces as little as it can.
    """
    for method, program in functional.items():
        decompose_if_opaque(program)
        assign_debug_handles(program.graph)
        record_stage(f"{method}-functional", program)
    # State is named after any retrace, since a retrace makes new nodes.
    name_state(functional.items())
    edge = {}
    for method, program in functional.items():
        native = [
            ConfiguredBackend(
                stage.backend, stage.options.for_method(method), guards_sizes=not stage.backend.wraps
            )
            for stage in pipeline.backends_of(method)
        ]
        # Only the last stage may wrap one of ExecuTorch's own backends.
        wrapped = native.pop() if native[-1].backend.wraps else None
        for stage in native:
            announce(f"partitioning {method} for {stage.backend.name}")
            pin_listed(program.graph, stage.options)
            apply_transforms(program, stage.backend.transforms)
            require_bounded_sizes(program.graph)
            if stage is native[0]:
                checks.add_for_delegates(method, program, _may_be_delegated(native))
            if stage.narrows_int64:
                checks.add_for_downcasting(method, program, stage.may_take)
            if wrapped and stage is native[-1] and is_quantized(program):
                # Once a refused linear layer is decomposed, no other backend would recognize it.
                hand_over_quantized_calls(program, wrapped, may_end_up_with(stage, program), report)
            program = _delegate(method, program, stage, report)
        if not wrapped:
            report.add_cpu_operators(method, program.graph.nodes)
        elif is_quantized(program):
            hand_over_quantized_calls(program, wrapped, set(), report)
        use_quantized_kernels(program, lambda _: True)
        _fit_to_cpu_kernels(program, kernels)
        if wrapped:
            edge[method] = _delegate_to_wrapped(method, program, wrapped, report)
        else:
            refuse_remaining_faults(program)
            store_densely(program)
            edge[method] = to_edge_dialect(program)
        gather_branches(edge[method])
    return edge


def _may_be_delegated(stages: Sequence[Stage]) -> Callable[[Node], bool]:
    """Returns a test of whether any stage may take a node. A foreign partitioner may take any."""
    return lambda node: any(
        not isinstance(stage, ConfiguredBackend) or stage.may_take(node) for stage in stages
    )


def _fit_to_cpu_kernels(program: ExportedProgram, kernels: Callable[[], KernelLibrary]) -> None:
    """Rewrites the calls that stay on the CPU into ones that have a kernel, and that it gets right."""
    fix_cpu_calls(program, lambda _: "no backend takes it")
    decompose_remaining(program)
    expand_suppression(program)
    if replace_calls_without_kernels(program, kernels):
        fix_cpu_calls(program, lambda _: "no backend takes it")


def _delegate_to_wrapped(
    method: str, program: ExportedProgram, stage: ConfiguredBackend, report: Report
) -> ExportedProgram:
    """Delegates to one of ExecuTorch's backends, which takes the edge program that the CPU would get."""
    announce(f"compiling {method} for {stage.backend.name}")
    store_densely(program)
    edge = apply_transforms(to_edge_dialect(program), stage.backend.transforms)
    claimed = dict.fromkeys(filter(is_claimed, edge.graph.nodes), _CLAIMED)
    plan = stage.plan(edge, stage.verdicts(edge) | claimed, may_edit=False)
    report.add_plan(method, stage.backend.name, plan)
    edge = splice_delegates(edge, plan, stage, report, method)
    record_stage(f"{method}-delegated-to-{stage.backend.name}", edge)
    report.add_cpu_operators(method, edge.graph.nodes)
    refuse_remaining_faults(edge)
    return edge


def _delegate(
    method: str, program: ExportedProgram, stage: ConfiguredBackend, report: Report
) -> ExportedProgram:
    plan = stage.plan(program, stage.verdicts_after_decomposing(program), may_edit=True)
    record_stage(f"{method}-decomposed-for-{stage.backend.name}", program)
    report.add_plan(method, stage.backend.name, plan)
    report.add_small_weights(program)
    announce(f"compiling {method} for {stage.backend.name}")
    program = splice_delegates(program, plan, stage, report, method)
    record_stage(f"{method}-delegated-to-{stage.backend.name}", program)
    return program


@data_sizes_kept()
def delegate_by_standard_flow(
    methods: Mapping[str, ExportedProgram],
    pipeline: Pipeline,
    checks: InputChecks,
    report: Report,
) -> dict[str, ExportedProgram]:
    """Returns the programs in the edge dialect, with their delegates, as ExecuTorch lowers them.

    This flow is slower than the direct one, but it calls every hook that a foreign partitioner may rely on.
    """
    announce("lowering through ExecuTorch's standard flow")
    partitioners = {
        method: [_partitioner(stage, method) for stage in pipeline.stages_of(method)] for method in methods
    }
    for method, program in methods.items():
        checks.add_for_delegates(method, program, _may_be_delegated(pipeline.stages_of(method)))
        if downcasting := [stage for stage in pipeline.backends_of(method) if stage.narrows_int64]:
            checks.add_for_downcasting(method, program, _may_be_delegated(downcasting))
    for method, program in methods.items():
        expand_suppression(program)
        hand_over_in_standard_flow(program, pipeline.stages_of(method), report)
    for method, program in methods.items():
        if all(stage.backend.wraps for stage in pipeline.backends_of(method)):
            # A SharedPartitioner would fix these calls itself, but none takes part.
            use_quantized_kernels(program, lambda _: True)
            fix_cpu_calls(program, lambda _: "no partitioner took it")
    manager = to_edge_transform_and_lower(
        dict(methods), partitioner=partitioners, compile_config=unchecked_edge_config()
    )
    edge = {method: manager.exported_program(method) for method in methods}
    for method, program in edge.items():
        shared = [
            partitioner for partitioner in partitioners[method] if isinstance(partitioner, SharedPartitioner)
        ]
        for partitioner in shared:
            _merge_report(partitioner.report, method, report)
        record_stage(f"{method}-delegated", program)
        backends = {partitioner.backend.delegate_id: partitioner.backend for partitioner in shared}
        for module in program.graph_module.modules():
            if not isinstance(module, LoweredBackendModule):
                continue
            backend = backends.get(module.backend_id)
            if backend is None:
                report.add_partition(method, module.backend_id, module.original_module.graph.nodes)
                _report_marks(method, module.original_module, report)
            elif backend.holds_state and backend.shares_state:
                module.meta[HELD_STATE] = state_names(module.original_module)
        report.add_cpu_operators(method, program.graph.nodes)
        if not shared:
            refuse_remaining_faults(program)
    return edge


def _report_marks(method: str, partition: ExportedProgram, report: Report) -> None:
    """Lists the approximations and notes on a partition's calls, unless an earlier partitioner has."""
    for findings, descriptions_of in ((report.approximations, approximations_of), (report.notes, notes_of)):
        marks = [
            Approximation(method, display_name(aten_op(node)), text, module_path(node), source_line(node))
            for node in partition.graph.nodes
            if node.op == "call_function"
            for text in descriptions_of(node)
        ]
        findings += [finding for finding in marks if finding not in findings]


def _merge_report(source: Report, method: str, report: Report) -> None:
    """Adds a partitioner's own report to the export's, under a method's name that it could not know."""
    report.partitions += [replace(partition, method=method) for partition in source.partitions]
    report.approximations += [
        replace(approximation, method=method) for approximation in source.approximations
    ]
    report.notes += [replace(note, method=method) for note in source.notes]
    report.transfers += [replace(transfer, method=method) for transfer in source.transfers]


def _partitioner(stage: Stage, method: str) -> Partitioner:
    if not isinstance(stage, ConfiguredBackend):
        return stage
    if stage.backend.wraps:
        return stage.backend.wraps.partitioner()
    return SharedPartitioner.of(stage.backend, stage.options.for_method(method))
