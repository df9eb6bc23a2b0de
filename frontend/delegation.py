"""The two ways from ExportedPrograms to edge programs with delegates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from ptekit.exir_ext.executorch_internals import unchecked_edge_config
from ptekit.exir_ext.graph.decompose import decompose_if_opaque
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import Judge, plan_partitions
from ptekit.exir_ext.program.emit import to_edge_dialect
from ptekit.exir_ext.program.splice import splice_delegates
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.frontend.progress import announce


def delegate_directly(
    method: str, original: ExportedProgram, judges: Sequence[Judge], report: Report
) -> ExportedProgram:
    """Partitions while operators are still whole, and traces as little as it can."""
    announce(f"preparing {method}")
    program = copy_program(original)
    functionalize(program)
    decompose_if_opaque(program)
    assign_debug_handles(program.graph)
    for judge in judges:
        announce(f"partitioning {method} for {judge.backend.name}")
        pin_listed(program.graph, judge.options)
        apply_transforms(program, judge.backend.transforms)
        plan = plan_partitions(program.graph, judge.verdicts_after_decomposing(program))
        report.add_plan(method, judge.backend.name, plan)
        announce(f"compiling {method} for {judge.backend.name}")
        program = splice_delegates(program, plan, judge)
    report.add_cpu_operators(method, program.graph.nodes)
    return to_edge_dialect(program)


def delegate_by_standard_flow(
    methods: Mapping[str, ExportedProgram], stages: Sequence[Judge | Partitioner], report: Report
) -> dict[str, ExportedProgram]:
    """Slower, but it calls every hook that a partitioner from elsewhere may rely on."""
    announce("lowering through ExecuTorch's standard flow")
    partitioners = {
        method: [
            SharedPartitioner.of(stage.backend, stage.options) if isinstance(stage, Judge) else stage
            for stage in stages
        ]
        for method in methods
    }
    copies = {method: copy_program(program) for method, program in methods.items()}
    manager = to_edge_transform_and_lower(
        copies, partitioner=partitioners, compile_config=unchecked_edge_config()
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
        reported = {partitioner.backend.delegate_id for partitioner in ours}
        for module in program.graph_module.modules():
            if isinstance(module, LoweredBackendModule) and module.backend_id not in reported:
                report.add_partition(method, module.backend_id, module.original_module.graph.nodes)
        report.add_cpu_operators(method, program.graph.nodes)
    return edge
