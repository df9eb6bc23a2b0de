"""`ptekit.lower` and its dry run, `ptekit.explain`: they check their arguments, and pick the way to lower."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.schema import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.checks.finding import InputChecks
from ptekit.exir_ext.device import list_transfers
from ptekit.exir_ext.device.config import IO_CHOICES
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line, unknown_name
from ptekit.exir_ext.graph.assumptions import sizes_protected
from ptekit.exir_ext.graph.state import name_state, shared_state
from ptekit.exir_ext.kernels import KernelLibrary
from ptekit.exir_ext.options import parse_for_each
from ptekit.exir_ext.partition import Report, SharedPartitioner
from ptekit.exir_ext.partition.cost import multiplications
from ptekit.exir_ext.partition.lists import unmatched_modules
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.preprocessor import Preprocessor
from ptekit.exir_ext.program import origins, trial_shapes
from ptekit.exir_ext.program.emit import emit
from ptekit.exir_ext.program.shared_state import require_state_to_stay_shared
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.frontend.delegation import delegate_by_standard_flow, delegate_directly, make_functional
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.dumps import dumping_stages
from ptekit.frontend.interface import images, signature
from ptekit.frontend.lowered import Lowered
from ptekit.frontend.shrinking import shrink
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import Source
from ptekit.frontend.tasks.table import prepare
from ptekit.frontend.tracing.lock import one_at_a_time
from ptekit.frontend.tracing.methods import exported_methods

BackendChoice: TypeAlias = str | Partitioner
Model: TypeAlias = (
    torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram] | str | os.PathLike[str] | Source
)
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# Some 10 ms on a phone.
_HEAVY_FOR_PORTABLE_KERNELS = 10**7


@dataclass(frozen=True)
class _Request:
    """What to lower, as `lower` takes it."""

    model: Model
    example_inputs: Any
    dynamic_shapes: Any
    _: KW_ONLY
    io: str
    kernel_yaml: Paths
    constant_methods: Mapping[str, Any] | None = None
    recipe: Recipe | None = None
    calibration: Any = None
    # Named data.
    records: Mapping[str, bytes] = field(default_factory=dict)
    # The files to save beside the program, by what ends their names.
    companions: Mapping[str, bytes] = field(default_factory=dict)

    def for_task(
        self,
        task: str | None,
        context: int | None,
        tokenizer: Any,
        dtype: torch.dtype | None,
        warnings: list[str],
    ) -> "_Request":
        if task is None:
            if (context, tokenizer, dtype) != (None, None, None) or isinstance(self.model, str | os.PathLike):
                raise UsageError(
                    "a model by its name, a context, a dtype and a tokenizer are for a task: give one"
                )
            return self
        if self.example_inputs is not None or self.dynamic_shapes is not None:
            raise UsageError("a task has inputs and shapes of its own: give neither")
        source = self.model if isinstance(self.model, Source) else Source(self.model, tokenizer)
        source = replace(source, dtype=dtype) if dtype else source
        prepared = prepare(
            TaskRequest(task, source, context, self.recipe.scheme if self.recipe else None, self.calibration)
        )
        warnings += prepared.warnings
        return replace(
            self,
            model=prepared.methods,
            constant_methods={**prepared.constant_methods, **(self.constant_methods or {})},
            # Such tokens are good for the scales alone.
            recipe=replace(self.recipe, error_feedback=False)
            if self.recipe and prepared.record.is_self_calibrated
            else self.recipe,
            calibration=prepared.calibration,
            records={**self.records, **prepared.record.as_named_data()},
            companions=source.tokenizer_files(),
        )

    def methods(self, warnings: list[str]) -> dict[str, ExportedProgram]:
        methods = exported_methods(self.model, self.example_inputs, self.dynamic_shapes, warnings)
        if repeated := sorted(methods.keys() & (self.constant_methods or {}).keys()):
            raise UsageError(f"{repeated[0]!r} names both a method and a constant method")
        return methods

    def kernels(self) -> Callable[[], KernelLibrary]:
        """ExecuTorch's list is read only if something stays on the CPU. The user's are read at once."""
        paths = [self.kernel_yaml] if isinstance(self.kernel_yaml, str | os.PathLike) else self.kernel_yaml
        library = cache(lambda: KernelLibrary.shipped().extended(paths))
        if paths:
            library()
        return library


@one_at_a_time
def lower(
    model: Model,
    example_inputs: Any = None,
    backend: BackendChoice | Sequence[BackendChoice] = "vulkan",
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    io: str = "host",
    constant_methods: Mapping[str, Any] | None = None,
    *,
    kernel_yaml: Paths = (),
    require_full: bool = False,
    dump: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    task: str | None = None,
    context: int | None = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    labels: Sequence[str] | None = None,
) -> Lowered:
    """Lowers a model to an ExecuTorch program. The model and its weights are left as they are.

    Args:
        model: a module, an ExportedProgram, or ExportedPrograms by method name. With a task: a
            transformers model, its name on the hub, or its folder.
        example_inputs: for a module, its arguments as a tuple, or its keyword arguments as a dict.
        backend: a name or any ExecuTorch partitioner, or several to apply in order.
        options: for the backends given by name; `ptekit backends` lists them.
        dynamic_shapes: for a module, as `torch.export.export` takes them. Each needs an upper bound.
        io: where the inputs and outputs of methods live, "host" or "device".
        constant_methods: values by name, each stored as a method that returns it.
        kernel_yaml: files that declare your own CPU kernels, beside those that ExecuTorch ships.
        require_full: whether an operator that stays on the CPU is an error. No partition is then too small.
        dump: a folder in which to write the graph after each stage, as text.
        quantize: "int8", "int4" or "fp16", for the weights of linear layers, convolutions and embeddings.
        calibration: typical inputs, each like `example_inputs`, for `quantize` and for `force_fp16`.
            With a task, it may be text.
        task: what a transformers model is to do, such as "text-generation".
        context: with a task, the most tokens that the program holds.
        tokenizer: with a task, a transformers tokenizer, its name or its folder. By default, the model's.
        dtype: with "text-generation", what the program computes in, such as `torch.bfloat16`.
        preprocessing: how `ptekit run` prepares a photo: `mean`, `std`, `crop` and `interpolation`.
        labels: the names of the classes, for `ptekit run`.
    """
    recipe, options = Recipe.take_from(quantize, options)
    report, stages = Report(), _stages(backend, options)
    if require_full:
        stages = [
            ConfiguredBackend(stage.backend, replace(stage.options, keep_small_partitions=True))
            if isinstance(stage, ConfiguredBackend)
            else stage
            for stage in stages
        ]
    with dumping_stages(dump):
        request = _Request(
            model,
            example_inputs,
            dynamic_shapes,
            io=io,
            kernel_yaml=kernel_yaml,
            constant_methods=constant_methods,
            recipe=recipe,
            calibration=calibration,
            records=images.as_named_data(preprocessing, labels),
        ).for_task(task, context, tokenizer, dtype, report.warnings)
        program = _run(request, stages, report)
    if require_full:
        report.require_full()
    return Lowered(program, report, request.companions)


@one_at_a_time
def explain(
    model: Model,
    example_inputs: Any = None,
    backend: BackendChoice | Sequence[BackendChoice] = "vulkan",
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    io: str = "host",
    *,
    kernel_yaml: Paths = (),
    quantize: str | None = None,
    calibration: Any = None,
    task: str | None = None,
    context: int | None = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
) -> Report:
    """The report that `lower` would give, without compiling anything. It takes ptekit's own backends only."""
    recipe, options = Recipe.take_from(quantize, options)
    report, stages = Report(), _stages(backend, options)
    request = _Request(
        model,
        example_inputs,
        dynamic_shapes,
        io=io,
        kernel_yaml=kernel_yaml,
        recipe=recipe,
        calibration=calibration,
    ).for_task(task, context, tokenizer, dtype, report.warnings)
    if any(isinstance(stage, ConfiguredBackend) and stage.backend.wraps for stage in stages[:-1]):
        raise UsageError("explain takes xnnpack only as the last backend")
    try:
        program = _run(request, list(map(_without_compiler, stages)), report)
        report.transfers += list_transfers(program)
    except PtekitError as error:
        if not (report.partitions or report.cpu_operators):
            raise
        report.obstacle = str(error)
    return report


def _without_compiler(stage: ConfiguredBackend | Partitioner) -> ConfiguredBackend:
    if not isinstance(stage, ConfiguredBackend):
        raise UsageError(f"{type(stage).__name__} cannot partition without compiling: use ptekit.lower")
    members = {"options": stage.backend.options, "build": staticmethod(lambda *_: PreprocessResult())}
    details = type(stage.backend.delegate_id, (Preprocessor,), members)
    return ConfiguredBackend(replace(stage.backend, details=details), stage.options)


def _run(
    request: _Request, stages: Sequence[ConfiguredBackend | Partitioner], report: Report
) -> ExecutorchProgramManager:
    judges = [stage for stage in stages if isinstance(stage, ConfiguredBackend)]
    # ExecuTorch's backends leave a program in the edge dialect, so none of ptekit's can follow one directly.
    are_all_ours = judges == stages and not any(judge.backend.wraps for judge in judges[:-1])
    if request.io not in IO_CHOICES:
        raise unknown_name("io", request.io, IO_CHOICES)
    if request.io == "device" and are_all_ours and all(judge.device.is_host for judge in judges):
        names = " and ".join(judge.backend.name for judge in judges)
        raise UsageError(
            f'io="device" needs a target_device, and with {names} every tensor between calls is on the host'
        )
    kernels, methods = request.kernels(), request.methods(report.warnings)
    with _failures_explained(), sizes_protected(*methods.values()):
        records = {**request.records, **trial_shapes.as_named_data(methods)}
        functional = make_functional(methods)
        records |= signature.as_named_data(methods, functional)
        name_state(functional.items())
        shared = shared_state(functional)
        report.warnings += _unknown_modules(functional, judges)
        checks = InputChecks(functional, wanted=all(judge.options.check_inputs for judge in judges))
        records |= shrink(functional, judges, request.recipe, request.calibration, report)
        if are_all_ours:
            edge = delegate_directly(functional, judges, kernels, checks, report)
        else:
            edge = delegate_by_standard_flow(functional, stages, checks, report)
        require_state_to_stay_shared(shared, edge)
        if are_all_ours and not judges[-1].backend.wraps:
            report.warnings += _advice_on_heavy_work(edge)
        announce("emitting the program")
        records |= origins.as_named_data(edge)
        program = emit(edge, request.constant_methods, request.io, kernels, records, checks.by_method())
    report.add_checks(checks.by_method())
    for method in edge:
        report.add_emitted_calls(method, program.exported_program(method))
    if request.io == "device":
        report.warnings += _left_on_the_host(program)
    return program


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except PtekitError:
        raise
    except GuardOnDataDependentSymNode as error:
        lines = re.findall(r'File "([^"]+)", line (\d+)', str(error).partition("Original traceback")[2])
        where = "".join(f" at {file}:{number}" for file, number in lines[-1:])
        raise PtekitError(
            f"a call{where} has a size or an index that depends on data in a way that PyTorch cannot "
            f"decompose: {first_line(error)}"
        ) from error
    except Exception as error:
        raise PtekitError(f"cannot lower the model: {first_line(error)}") from error


def _stages(
    backend: BackendChoice | Sequence[BackendChoice], options: Mapping[str, Any] | None
) -> list[ConfiguredBackend | Partitioner]:
    choices = list(backend) if isinstance(backend, list | tuple) else [backend]
    if not choices:
        raise UsageError("the list of backends is empty")
    named = {choice: load_backend(choice) for choice in choices if isinstance(choice, str)}
    if options and not named:
        raise UsageError("options are for a backend given by name: pass them to the partitioner instead")
    parsed = parse_for_each([backend.options for backend in named.values()], options)
    by_name = {
        name: ConfiguredBackend(backend, own)
        for (name, backend), own in zip(named.items(), parsed, strict=True)
    }

    def stage(choice: object) -> ConfiguredBackend | Partitioner:
        if isinstance(choice, str):
            return by_name[choice]
        if isinstance(choice, SharedPartitioner):
            return ConfiguredBackend(choice.backend, choice.options)
        if not isinstance(choice, Partitioner):
            raise UsageError(f"a backend is a name or an instance of a partitioner, not {choice!r}")
        return choice

    return [stage(choice) for choice in choices]


def _unknown_modules(
    functional: Mapping[str, ExportedProgram], judges: Sequence[ConfiguredBackend]
) -> list[str]:
    graphs = [program.graph for program in functional.values()]
    entries = (entry for judge in judges for entry in unmatched_modules(graphs, judge.options))
    return [f"the model has no module {entry!r}" for entry in entries]


def _advice_on_heavy_work(edge: Mapping[str, ExportedProgram]) -> list[str]:
    count = sum(multiplications(node) for program in edge.values() for node in program.graph.nodes)
    advice = (
        f"{count / 1e6:,.0f} million multiplications are left to ExecuTorch's portable CPU kernels, "
        "which are slow: give xnnpack as the last backend, as in --backend vulkan --backend xnnpack"
    )
    return [advice] if count >= _HEAVY_FOR_PORTABLE_KERNELS else []


def _left_on_the_host(program: ExecutorchProgramManager) -> list[str]:
    """Moving these to a device would only add the copies that io="device" is meant to save."""
    return [
        f"{role} {position} of {plan.name} is on the host: no device delegate {verb} it"
        for plan in program.executorch_program.execution_plan
        if plan.name in program.methods
        for role, verb, indices in (("input", "reads", plan.inputs), ("output", "makes", plan.outputs))
        for position, value in enumerate(plan.values[index].val for index in indices)
        if isinstance(value, Tensor) and not (value.extra_tensor_info and value.extra_tensor_info.device_type)
    ]
