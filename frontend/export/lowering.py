"""The steps of an export, in order."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from executorch.exir import ExecutorchProgramManager
from executorch.exir.schema import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import ptekit.backends
from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.checks.finding import InputChecks
from ptekit.exir_ext.decoder_style import DECODE, PREFILL
from ptekit.exir_ext.device import list_transfers
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.graph.assumptions import sizes_protected
from ptekit.exir_ext.graph.state import name_state, shared_state
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.partition import Report
from ptekit.exir_ext.partition.cost import multiplications
from ptekit.exir_ext.partition.lists import unmatched_modules
from ptekit.exir_ext.program import origins, trial_shapes
from ptekit.exir_ext.program.emit import emit
from ptekit.exir_ext.program.shared_state import require_state_to_stay_shared
from ptekit.exir_ext.program.weights_file import move_weights_out
from ptekit.frontend.export import signatures
from ptekit.frontend.export.decoder_methods import (
    decoder_methods,
    decoder_signatures,
    obstacle_to_decode_method,
)
from ptekit.frontend.export.delegation import delegate_by_standard_flow, delegate_directly, make_functional
from ptekit.frontend.export.dumps import dumping_stages
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.manifest.building import add_manifest
from ptekit.frontend.export.quantizing import set_precisions
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.export.stages import Pipeline
from ptekit.frontend.export.traced import TracedModel, trace_request
from ptekit.frontend.export.tracing.lock import one_at_a_time

# So many multiplications take ExecuTorch's portable kernels some 10 ms on a phone.
_HEAVY_FOR_PORTABLE_KERNELS = 10**7


@one_at_a_time
def lower_request(request: ExportRequest) -> Lowered:
    """Exports a model. With `require_full`, the caller checks the report, which it may want to show first."""
    pipeline = Pipeline.of(request)
    kernels = _kernel_library(request)
    report = Report()
    with dumping_stages(request.dump):
        traced = trace_request(request, pipeline, report.warnings)
        program = _lower(traced, pipeline, request.io, kernels, report)
    traced = _with_companions_lowered(traced)
    backends = [stage.backend for stage in pipeline.backends]
    manifest = None
    with _failures_explained():
        if request.weights_file:
            report.warnings += move_weights_out(program, backends)
        if traced.description:
            manifest = add_manifest(program, traced.description, traced.companions, backends, report)
    return Lowered(program, report, traced.companions, manifest)


@one_at_a_time
def explain_request(request: ExportRequest) -> Report:
    """Exports a model with no compilers. A failure after partitioning becomes the report's `obstacle`."""
    pipeline = Pipeline.of(request).without_compilers()
    kernels = _kernel_library(request)
    report = Report()
    with dumping_stages(request.dump):
        traced = trace_request(request, pipeline, report.warnings)
        try:
            report.add_transfers(list_transfers(_lower(traced, pipeline, request.io, kernels, report)))
        except PtekitError as error:
            if not (report.partitions or report.cpu_operators):
                raise
            report.obstacle = str(error)
    return report


def _with_companions_lowered(traced: TracedModel) -> TracedModel:
    files = {
        suffix: lower_request(ExportRequest(program, backend=ptekit.backends.FOR_CPU)).buffer
        for suffix, program in traced.companion_programs.items()
    }
    return replace(traced, companions={**traced.companions, **files})


def _kernel_library(request: ExportRequest) -> Callable[[], KernelLibrary]:
    """Reads the user's kernel files at once, and ExecuTorch's list only if something stays on the CPU."""
    library = cache(lambda: KernelLibrary.shipped().extended(request.kernel_files))
    if request.kernel_files:
        library()
    return library


def _lower(
    traced: TracedModel, pipeline: Pipeline, io: str, kernels: Callable[[], KernelLibrary], report: Report
) -> ExecutorchProgramManager:
    methods = traced.methods
    report.checkpoint += traced.checkpoint
    if traced.description and traced.description.tokenizer:
        report.tokenizer = str(traced.description.tokenizer.cpp)
    pipeline = pipeline.for_methods(methods)
    with _failures_explained(), sizes_protected(*methods.values()):
        records = {**traced.records, **trial_shapes.as_named_data(methods)}
        functional = make_functional(methods, inlines_branches=pipeline.delegates_branches)
        described = signatures.signatures_of(methods, functional)
        name_state(functional.items())
        shared = shared_state(functional)
        report.warnings += _unknown_modules(functional, pipeline)
        checks = InputChecks(
            functional, wanted=all(stage.options.check_inputs for stage in pipeline.backends)
        )
        pipeline, quantization = set_precisions(functional, traced, pipeline, report)
        records |= quantization
        if pipeline.is_direct:
            edge = delegate_directly(functional, pipeline, kernels, checks, report)
        else:
            edge = delegate_by_standard_flow(functional, pipeline, checks, report)
        require_state_to_stay_shared(shared, edge)
        report.warnings += _advice_on_heavy_work(edge, pipeline)
        all_checks = checks.by_method()
        if traced.has_decode_method and (obstacle := obstacle_to_decode_method(edge["forward"])):
            report.warnings.append(f"the program has no {DECODE} method of fixed sizes, since {obstacle}")
        elif traced.has_decode_method:
            edge |= decoder_methods(edge["forward"], pipeline.decoder_style)
            described |= decoder_signatures(described["forward"])
            all_checks |= dict.fromkeys((PREFILL, DECODE), all_checks["forward"])
        announce("emitting the program")
        records |= signatures.as_named_data(described) | origins.as_named_data(edge)
        program = emit(edge, traced.constant_methods, io, kernels, records, all_checks)
    report.add_checks(checks.by_method())
    for method in edge:
        report.add_emitted_calls(method, program.exported_program(method))
    if io == "device":
        report.warnings += _left_on_the_host(program)
    return program


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except PtekitError:
        raise
    except GuardOnDataDependentSymNode as error:
        frames = re.findall(r'File "([^"]+)", line (\d+)', str(error).partition("Original traceback")[2])
        where = f" at {':'.join(frames[-1])}" if frames else ""
        raise PtekitError(
            f"a call{where} has a size or an index that depends on data in a way that PyTorch cannot "
            f"decompose: {first_line(error)}"
        ) from error
    except Exception as error:
        raise PtekitError(f"cannot lower the model: {first_line(error)}") from error


def _unknown_modules(functional: Mapping[str, ExportedProgram], pipeline: Pipeline) -> list[str]:
    graphs = [program.graph for program in functional.values()]
    entries = (entry for stage in pipeline.backends for entry in unmatched_modules(graphs, stage.options))
    return [f"the model has no module {entry!r}" for entry in entries]


def _advice_on_heavy_work(edge: Mapping[str, ExportedProgram], pipeline: Pipeline) -> list[str]:
    if not pipeline.is_direct:
        return []
    counts = {
        method: sum(map(multiplications, program.graph.nodes))
        for method, program in edge.items()
        if not pipeline.backends_of(method)[-1].backend.wraps
    }
    count = sum(counts.values())
    if count < _HEAVY_FOR_PORTABLE_KERNELS:
        return []
    heaviest = max(counts, key=counts.__getitem__)
    names = [*(stage.backend.name for stage in pipeline.backends_of(heaviest)), ptekit.backends.FOR_CPU]
    flags = " ".join(f"--backend {name}" for name in names)
    return [
        f"{count / 1e6:,.0f} million multiplications are left to ExecuTorch's portable CPU kernels, "
        f"which are slow: give {ptekit.backends.FOR_CPU} as the last backend, as in {flags}"
    ]


def _left_on_the_host(program: ExecutorchProgramManager) -> list[str]:
    """Lists the inputs and outputs that stay on the host, since a device would only add copies of them."""
    warnings = []
    for plan in program.executorch_program.execution_plan:
        if plan.name not in program.methods:
            continue
        for role, verb, indices in (("input", "reads", plan.inputs), ("output", "makes", plan.outputs)):
            for position, index in enumerate(indices):
                if _is_host_tensor(plan.values[index].val):
                    warnings.append(
                        f"{role} {position} of {plan.name} is on the host: no device delegate {verb} it"
                    )
    return warnings


def _is_host_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not (value.extra_tensor_info and value.extra_tensor_info.device_type)
