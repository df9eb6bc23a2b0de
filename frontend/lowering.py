"""`ptekit.lower`: partitions while operators are still whole, and traces as little as it can."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line, unknown_name
from ptekit.exir_ext.graph.decompose import decompose_if_opaque
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.exir_ext.partition.lists import pin_listed, unmatched_modules
from ptekit.exir_ext.partition.plan import Judge, plan_partitions
from ptekit.exir_ext.program.emit import emit
from ptekit.exir_ext.program.splice import splice_delegates
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.lowered import Lowered
from ptekit.frontend.progress import announce
from ptekit.frontend.tracing import exported_methods

BackendChoice = str | SharedPartitioner


def lower(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    example_inputs: Any = None,
    backend: BackendChoice | Sequence[BackendChoice] = "vulkan",
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    io: str = "host",
    constant_methods: Mapping[str, Any] | None = None,
) -> Lowered:
    """Lowers a model to an ExecuTorch program. The model and its weights are left as they are.

    Args:
        model: a module, an ExportedProgram, or ExportedPrograms by method name.
        example_inputs: for a module, its arguments as a tuple, or its keyword arguments as a dict.
        backend: a name or a partitioner, or several to apply in order.
        options: for a backend given by name; `ptekit backends` lists them.
        dynamic_shapes: for a module, as `torch.export.export` takes them. Each needs an upper bound.
        io: where the inputs and outputs of methods live.
        constant_methods: values by name, each stored as a method that returns it.
    """
    judges = _judges(backend, options)
    if io != "host":
        raise unknown_name("io", io, ["host"])
    methods = exported_methods(model, example_inputs, dynamic_shapes)
    if repeated := sorted(methods.keys() & (constant_methods or {}).keys()):
        raise UsageError(f"{repeated[0]!r} names both a method and a constant method")

    report = Report()
    for judge in judges:
        unmatched = unmatched_modules((program.graph for program in methods.values()), judge.options)
        report.warnings += [f"the model has no module {entry!r}" for entry in unmatched]
    try:
        delegated = {name: _delegate(name, program, judges, report) for name, program in methods.items()}
        announce("emitting the program")
        return Lowered(emit(delegated, constant_methods), report)
    except PtekitError:
        raise
    except Exception as error:
        raise PtekitError(f"cannot lower the model: {first_line(error)}") from error


def _delegate(
    method: str, original: ExportedProgram, judges: Sequence[Judge], report: Report
) -> ExportedProgram:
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
        report.add_partitions(method, judge.backend.name, plan)
        if judge is judges[-1]:
            report.add_cpu_operators(method, plan)
        announce(f"compiling {method} for {judge.backend.name}")
        program = splice_delegates(program, plan, judge)
    return program


def _judges(
    backend: BackendChoice | Sequence[BackendChoice], options: Mapping[str, Any] | None
) -> list[Judge]:
    choices = list(backend) if isinstance(backend, list | tuple) else [backend]
    if not choices:
        raise UsageError("the list of backends is empty")
    if options and not any(isinstance(choice, str) for choice in choices):
        raise UsageError("options are for a backend given by name: pass them to the partitioner instead")

    def judge(choice: object) -> Judge:
        if isinstance(choice, SharedPartitioner):
            return Judge(choice.backend, choice.options)
        if not isinstance(choice, str):
            raise UsageError(f"a backend is a name or a ptekit partitioner, not {type(choice).__name__}")
        named = load_backend(choice)
        return Judge(named, named.options.parse(options))

    return [judge(choice) for choice in choices]
