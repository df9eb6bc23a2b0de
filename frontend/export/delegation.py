"""The two ways to put delegates into ExportedPrograms."""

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
from ptekit.exir_ext.encodings.on_cpu import use_quantized_kernels
from ptekit.exir_ext.executorch_internals import unchecked_edge_config
from ptekit.exir_ext.graph.decompose import decompose_if_opaque, decompose_remaining
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.graph.state import name_state, state_names
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.program.cpu_kernels import replace_calls_without_kernels
from ptekit.exir_ext.program.emit import to_edge_dialect
from ptekit.exir_ext.program.splice import HELD_STATE, splice_delegates
from ptekit.exir_ext.safeguards.cpu_calls import mend_cpu_calls, refuse_remaining_faults
from ptekit.exir_ext.safeguards.dim_orders import store_densely
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.exir_ext.transforms import apply_transforms


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Most of what is made here lasts, and each full collection walks all of PyTorch and the graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def make_functional(methods: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """Copies, which share the originals' weights."""
    copies = {}
    for method, original in methods.items():
        announce(f"preparing {method}")
        record_stage(f"{method}-exported", original)
        copies[method] = functional_copy(original)
    return copies


@_collector_paused()
def delegate_directly(
    functional: Mapping[str, ExportedProgram],
    judges: Sequence[ConfiguredBackend],
    kernels: Callable[[], KernelLibrary],
    checks: InputChecks,
    report: Report,
) -> dict[str, ExportedProgram]:
    """Partitions while operators are still whole, and traces as little as it can. Gives edge programs."""
    for method, program in functional.items():
        decompose_if_opaque(program)
        assign_debug_handles(program.graph)
        record_stage(f"{method}-functional", program)
    # After any retrace, which makes new nodes.
    name_state(functional.items())
    edge = {}
    for method, program in functional.items():
        own = [ConfiguredBackend(judge.backend, judge.options.for_method(method)) for judge in judges]
        last = own.pop() if own[-1].backend.wraps else None
        for judge in own:
            announce(f"partitioning {method} for {judge.backend.name}")
            pin_listed(program.graph, judge.options)
            apply_transforms(program, judge.backend.transforms)
            if judge is own[0]:
                checks.add_for_delegates(method, program, _may_be_delegated(own))
            if judge.narrows_int64:
                checks.add_for_narrowing(method, program, judge.may_take)
            program = _delegate(method, program, judge, report)
        if not last:
            report.add_cpu_operators(method, program.graph.nodes)
        use_quantized_kernels(program, lambda _: True)
        _fit_to_cpu_kernels(program, kernels)
        if last:
            edge[method] = _delegate_the_rest(method, program, last, report)
        else:
            refuse_remaining_faults(program)
            store_densely(program)
            edge[method] = to_edge_dialect(program)
    return edge


def _may_be_delegated(stages: Sequence[ConfiguredBackend | Partitioner]) -> Callable[[Node], bool]:
    return lambda node: any(
        not isinstance(stage, ConfiguredBackend) or stage.may_take(node) for stage in stages
    )


def _fit_to_cpu_kernels(program: ExportedProgram, kernels: Callable[[], KernelLibrary]) -> None:
    mend_cpu_calls(program, lambda _: "no backend takes it")
    decompose_remaining(program)
    if replace_calls_without_kernels(program, kernels):
        mend_cpu_calls(program, lambda _: "no backend takes it")


def _delegate_the_rest(
    method: str, program: ExportedProgram, judge: ConfiguredBackend, report: Report
) -> ExportedProgram:
    """To one of ExecuTorch's backends, which wants what the CPU would get."""
    announce(f"compiling {method} for {judge.backend.name}")
    apply_transforms(program, judge.backend.transforms)
    store_densely(program)
    edge = to_edge_dialect(program)
    plan = judge.plan(edge, judge.verdicts(edge), may_edit=False)
    report.add_plan(method, judge.backend.name, plan)
    edge = splice_delegates(edge, plan, judge, report, method)
    record_stage(f"{method}-delegated-to-{judge.backend.name}", edge)
    report.add_cpu_operators(method, edge.graph.nodes)
    refuse_remaining_faults(edge)
    return edge


def _delegate(
    method: str, program: ExportedProgram, judge: ConfiguredBackend, report: Report
) -> ExportedProgram:
    plan = judge.plan(program, judge.verdicts_after_decomposing(program), may_edit=True)
    record_stage(f"{method}-decomposed-for-{judge.backend.name}", program)
    report.add_plan(method, judge.backend.name, plan)
    report.add_small_weights(program)
    announce(f"compiling {method} for {judge.backend.name}")
    program = splice_delegates(program, plan, judge, report, method)
    record_stage(f"{method}-delegated-to-{judge.backend.name}", program)
    return program


def delegate_by_standard_flow(
    methods: Mapping[str, ExportedProgram],
    stages: Sequence[ConfiguredBackend | Partitioner],
    checks: InputChecks,
    report: Report,
) -> dict[str, ExportedProgram]:
    """Slower, but it calls every hook that a partitioner from elsewhere may rely on."""
    announce("lowering through ExecuTorch's standard flow")
    partitioners = {method: [_partitioner(stage, method) for stage in stages] for method in methods}
    for method, program in methods.items():
        checks.add_for_delegates(method, program, _may_be_delegated(stages))
        if narrowing := [
            stage for stage in stages if isinstance(stage, ConfiguredBackend) and stage.narrows_int64
        ]:
            checks.add_for_narrowing(method, program, _may_be_delegated(narrowing))
    if not any(isinstance(stage, ConfiguredBackend) and not stage.backend.wraps for stage in stages):
        # One of ours would see to this.
        for program in methods.values():
            mend_cpu_calls(program, lambda _: "no partitioner took it")
    manager = to_edge_transform_and_lower(
        dict(methods), partitioner=partitioners, compile_config=unchecked_edge_config()
    )
    edge = {method: manager.exported_program(method) for method in methods}
    for method, program in edge.items():
        ours = [
            partitioner for partitioner in partitioners[method] if isinstance(partitioner, SharedPartitioner)
        ]
        for partitioner in ours:
            report.partitions += [replace(found, method=method) for found in partitioner.report.partitions]
            report.approximations += [
                replace(found, method=method) for found in partitioner.report.approximations
            ]
            report.notes += [replace(found, method=method) for found in partitioner.report.notes]
            report.transfers += [replace(found, method=method) for found in partitioner.report.transfers]
        record_stage(f"{method}-delegated", program)
        backends = {partitioner.backend.delegate_id: partitioner.backend for partitioner in ours}
        for module in program.graph_module.modules():
            if not isinstance(module, LoweredBackendModule):
                continue
            if module.backend_id not in backends:
                report.add_partition(method, module.backend_id, module.original_module.graph.nodes)
            elif (backend := backends[module.backend_id]).holds_state and backend.shares_state:
                module.meta[HELD_STATE] = state_names(module.original_module)
        report.add_cpu_operators(method, program.graph.nodes)
        if not ours:
            refuse_remaining_faults(program)
    return edge


def _partitioner(stage: ConfiguredBackend | Partitioner, method: str) -> Partitioner:
    if not isinstance(stage, ConfiguredBackend):
        return stage
    wrapped = stage.backend.wraps
    return (
        wrapped.partitioner()
        if wrapped
        else SharedPartitioner.of(stage.backend, stage.options.for_method(method))
    )
