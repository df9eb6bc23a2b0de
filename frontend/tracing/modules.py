"""Traces a module, in such a way that the program does what the module does."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.graph.programs import input_specs, tensors_of
from ptekit.exir_ext.graph.provenance import describe, modules
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.safeguards.signature import training_calls
from ptekit.exir_ext.torch_internals import DropoutBase, NormBase, assuming_nothing_of_sizes, dims_of_inputs
from ptekit.frontend.tracing.assignments import assignments_copied, inner_assignments_stored
from ptekit.frontend.tracing.eager import (
    Inputs,
    copied,
    model_line,
    run_eagerly,
    split_arguments,
    state_restored,
)
from ptekit.frontend.tracing.fidelity import Fidelity, RangeFault


def trace_module(
    module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any, warnings: list[str]
) -> ExportedProgram:
    if example_inputs is None:
        raise UsageError("a module needs example inputs, as in ptekit.lower(model, (x,))")
    check_evaluating(module)
    announce("tracing the model")
    given = split_arguments(example_inputs)
    inputs = _plain(given, module)

    def attempt() -> tuple[Fidelity, RangeFault | None]:
        check_inputs(program := _export(module, inputs, by_name))
        _refuse_training(module, program)
        fidelity = Fidelity(module, program, inputs)
        return fidelity, fidelity.range_fault(dims_of_inputs(module, *inputs, by_name))

    by_name = resolved(dynamic_shapes, module, given)
    try:
        fidelity, fault = attempt()
    except UsageError:
        raise
    except PtekitError:
        if not (dynamic_shapes and (found := _without_assumptions(attempt))):
            raise
        fidelity, fault = found, None
    if fault and (found := _without_assumptions(attempt)):
        fidelity = found
    elif fault and fault.was_asked_for:
        raise PtekitError(f"the program would be wrong where {fault.text}. Leave such sizes out of the range")
    elif fault:
        warnings.append(f"the program is not valid where {fault.text}")
    warnings += fidelity.check_calls()
    return fidelity.program


def trace_call(module: torch.nn.Module, method: str, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    """Any method of a module, with no check of the trace."""
    with mock.patch.object(module, "forward", getattr(module, method)):
        return _export(module, _plain(inputs, module), resolved(dynamic_shapes or None, module, inputs))


def resolved(dynamic_shapes: Any, module: torch.nn.Module, inputs: Inputs) -> Any:
    """In a form that does not go by the identity of the example tensors."""
    if not isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        return dynamic_shapes
    try:
        return dynamic_shapes.dynamic_shapes(module, *inputs)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the model does not take these inputs: {first_line(error)}") from error


def check_evaluating(module: torch.nn.Module) -> None:
    for name, child in module.named_modules():
        is_random = isinstance(child, DropoutBase) and child.p > 0
        if child.training and (is_random or (isinstance(child, NormBase) and child.track_running_stats)):
            where = f"{type(child).__name__} {name}".strip()
            raise UsageError(f"the model's {where} is in training mode: call model.eval() first")


def check_inputs(program: ExportedProgram) -> None:
    for node in input_specs(program):
        for tensor in tensors_of(node):
            if tensor.device.type != "cpu":
                raise UsageError(
                    f"{node.name} is on {tensor.device}: move the model and its inputs to the CPU"
                )
            for axis, size in enumerate(tensor.shape):
                if not is_bounded(size):
                    raise PtekitError(
                        f"dimension {axis} of input {node.name} has no upper bound, and ExecuTorch plans "
                        'memory ahead: export it with one, as in torch.export.Dim("n", max=512)'
                    )


def _without_assumptions(attempt: Callable[[], tuple[Fidelity, RangeFault | None]]) -> Fidelity | None:
    """Slices then clip by formula. It comes second, since such formulas keep calls on the CPU."""
    with suppress(PtekitError), assuming_nothing_of_sizes():
        fidelity, fault = attempt()
        return None if fault else fidelity
    return None


def _plain(inputs: Inputs, module: torch.nn.Module) -> Inputs:
    """Tracing would build in that two tensors share memory, or that one is a transposed view."""
    seen = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        storage = storage_of(tensor)
        is_shared = storage in seen
        seen.add(storage)
        if storage is None:
            return tensor
        if tensor.is_contiguous() or (
            tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        ):
            return tensor.detach().clone() if is_shared or tensor.storage_offset() else tensor
        return tensor.detach().contiguous()

    return tree_map_only(torch.Tensor, plain, inputs)


def _export(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with inner_assignments_stored(module):
            return torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        if "copy__default" in str(error):
            with suppress(Exception), assignments_copied(module), inner_assignments_stored(module):
                return torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes)
        # If eager fails too, the fault is the inputs'.
        with state_restored(module):
            run_eagerly(module, *copied(inputs))
        raise PtekitError(
            f"torch.export cannot trace the model: {first_line(error)}{model_line(error)}"
        ) from error


def _refuse_training(module: torch.nn.Module, program: ExportedProgram) -> None:
    by_path = dict(module.named_modules(remove_duplicate=False))
    for node in training_calls(program):
        if by_path.get(modules(node)[-1][0] if modules(node) else "", module).training:
            raise UsageError(f"{describe(node)} is in training mode: call model.eval() first")
