"""Has a task arrange its model, and traces the methods that it gives."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import Channel, announce
from ptekit.exir_ext.checks.positions import declare_decoder
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.axes import InputAxes
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.torch_internals import ValueRanges
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.eager.running import model_line
from ptekit.frontend.export.tracing.modules import trace_call, trace_module
from ptekit.frontend.export.tracing.repeated_layers import trace_repeating
from ptekit.frontend.sources.inputs.datasets import read_dataset
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.prepared import Forward, PreparedTask, TaskMethod
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.task import Task

record_prepared_task: Channel[[PreparedTask]] = Channel()


@dataclass(frozen=True)
class TracedTask:
    prepared: PreparedTask
    programs: dict[str, ExportedProgram]


def trace_task(request: TaskRequest) -> TracedTask:
    task = load_task(request.task)
    source = request.source
    if source.dtype != torch.float32 and not task.computes_in_16_bits:
        raise UsageError(
            f"{request.task} computes in float32: leave out the dtype, and quantize its weights instead"
        )
    _check_runner(task, request)
    if paths := request.calibration_files:
        items = read_dataset(paths, [task.takes], has_passages=task.takes_passages).items
        request = replace(request, calibration=[item.value for item in items])
    try:
        prepared, programs = _trace_methods(task.prepare(request))
        prepared = replace(prepared, record=replace(prepared.record, runner=request.runner))
        has_tokenizer = prepared.record.has_tokenizer and request.wants_tokenizer
        if has_tokenizer and source.saved_tokenizer.replaced_steps:
            prepared.record.settings["tokenizer_steps"] = source.saved_tokenizer.replaced_steps
    except Refusal as refusal:
        raise UsageError(f"{source.label} does not suit {request.task}: {refusal}") from None
    except PtekitError:
        raise
    except Exception as error:
        cause = f"{first_line(error)}{model_line(error)}"
        raise PtekitError(f"cannot arrange {source.label} for {request.task}: {cause}") from error
    record_prepared_task(prepared)
    return TracedTask(prepared, programs)


def _check_runner(task: Task, request: TaskRequest) -> None:
    if request.runner is None or request.runner in task.runners:
        return
    others = "".join(f", or give {runner}" for runner in task.runners)
    raise UsageError(f"{request.runner} has no runner for {request.task}: leave out the runner{others}")


def _trace_methods(prepared: PreparedTask) -> tuple[PreparedTask, dict[str, ExportedProgram]]:
    """Returns the arrangement that could be traced, with its traces."""
    try:
        return prepared, {name: trace_method(method) for name, method in prepared.methods.items()}
    except PtekitError as error:
        if prepared.fallback is None:
            raise
        cause = first_line(error)
    return _trace_methods(prepared.fallback(cause))


@torch.no_grad()
def trace_method(method: TaskMethod) -> ExportedProgram:
    if method.check_decoder is None:
        return trace_module(method.module, method.example, _dynamic_shapes(method))
    program = _trace_decoder(method, method.check_decoder)
    if method.has_opaque_cache or method.counter or not method.can_rewind:
        declare_decoder(program, tokens=0, position=1, can_rewind=method.can_rewind, counter=method.counter)
    return program


def _trace_decoder(method: TaskMethod, check: Callable[[Forward], None]) -> ExportedProgram:
    """Traces each kind of layer once. If that fails in any way, it traces every layer."""

    def trace() -> ExportedProgram:
        announce("tracing the model")
        return trace_call(method.module, "forward", (method.example, {}), _dynamic_shapes(method))

    def checked(program: ExportedProgram) -> ExportedProgram:
        # Tracing records each range as starting at 2, and a decoder must take a single token.
        for symbol in InputAxes(program).axis_by_symbol:
            program.range_constraints[symbol] = ValueRanges(1, program.range_constraints[symbol].upper)
        check(_on_buffers_of(method.module, program))
        return program

    if method.repeated_layers:
        with suppress(PtekitError, Refusal):
            return checked(trace_repeating(method.module, method.repeated_layers, trace))
    return checked(trace())


def _on_buffers_of(module: torch.nn.Module, program: ExportedProgram) -> Forward:
    """Runs a module's trace on the buffers that the module has at each call, which a check may replace."""
    paths = program.graph_signature.inputs_to_buffers

    def current(node: Node, value: Any) -> Any:
        return module.get_buffer(paths[node.name]) if node.name in paths else value

    return lambda *inputs: evaluate(program, inputs, watch=current)[0]


def _dynamic_shapes(method: TaskMethod) -> list[dict[int, object] | None] | None:
    if not method.max_lengths:
        return method.dynamic_shapes
    shapes: list[dict[int, object] | None] = [None] * len(method.example)
    for position, bound in method.max_lengths.items():
        shapes[position] = {1: Dim.DYNAMIC(min=1, max=bound)}
    return shapes
