"""Traces a module, in such a way that the program does what the module does."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.graph.programs import input_specs, tensors_of
from ptekit.exir_ext.graph.provenance import describe, modules
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.patches.guards import fixed_sizes_located
from ptekit.exir_ext.patches.stack_traces import cheap_stack_traces
from ptekit.exir_ext.safeguards.signature import training_calls
from ptekit.exir_ext.torch_internals import DropoutBase, NormBase, assuming_nothing_of_sizes, dims_of_inputs
from ptekit.exir_ext.transforms.recurrent_layers import refuse_long_recurrences
from ptekit.frontend.eager.running import (
    Inputs,
    cause_and_line,
    model_frame,
    split_arguments,
)
from ptekit.frontend.export.tracing.assignments import assignments_copied, inner_assignments_stored
from ptekit.frontend.export.tracing.data_dependence import tracing_data_dependence
from ptekit.frontend.export.tracing.fidelity import Fidelity, written_weights
from ptekit.frontend.export.tracing.hidden_state import HiddenState
from ptekit.frontend.export.tracing.named_dims import as_auto_dims
from ptekit.frontend.export.tracing.sequences import sequences_kept_whole
from ptekit.frontend.patches import MODULE_FORWARD


def trace_module(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if example_inputs is None:
        raise UsageError("a module needs example inputs, as in ptekit.lower(model, (x,))")
    check_eval_mode(module)
    announce("tracing the model")
    given = split_arguments(example_inputs)
    return _Tracer(
        module, _normalized_inputs(given, module), resolve_dynamic_shapes(dynamic_shapes, module, given)
    ).trace()


class _Tracer:
    """Tries the ways of tracing in turn, from the simplest, until one matches the module."""

    def __init__(self, module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> None:
        self._module = module
        self._inputs = inputs
        self._shapes = dynamic_shapes
        self._hidden = HiddenState(module, inputs)

    def trace(self) -> ExportedProgram:
        outcome = _attempt(lambda: self._export(self._shapes))
        if isinstance(outcome, UsageError):
            raise outcome
        announce("running the model in eager PyTorch")
        self._hidden.find(written_weights(outcome) if isinstance(outcome, ExportedProgram) else None)
        if self._hidden.promoted or (self._hidden.changed and isinstance(outcome, PtekitError)):
            outcome = _attempt(lambda: self._export(self._shapes))
        if isinstance(outcome, ExportedProgram):
            outcome = _attempt(partial(self._checked, outcome, self._shapes))
        if isinstance(outcome, ExportedProgram):
            return outcome
        if isinstance(outcome, UsageError) or not self._shapes:
            raise outcome
        return self._trace_with_fallbacks(outcome)

    def _trace_with_fallbacks(self, failure: PtekitError) -> ExportedProgram:
        """Traces with looser assumptions about dynamic sizes. If that fails, it raises the clearest error."""
        dims = dims_of_inputs(self._module, *self._inputs, self._shapes)
        shapes = self._shapes
        # The second is how PyTorch's solver fails on a guard with a fraction, such as `2 * n > 7`.
        blames_named_dims = any(
            text in str(failure) for text in ("Constraints violated", "Expected op to be")
        )
        auto_dims = as_auto_dims(self._inputs, dims) if blames_named_dims else None
        if auto_dims:
            shapes = resolve_dynamic_shapes(auto_dims, self._module, self._inputs)
            outcome = _attempt(lambda: self._checked(self._export(shapes), shapes))
            if isinstance(outcome, ExportedProgram):
                return outcome
            failure = outcome
        # In this mode a slice's bounds are clamped symbolically. It comes last, since such size expressions
        # keep calls on the CPU.
        with suppress(PtekitError), assuming_nothing_of_sizes():
            return self._checked(self._export(shapes), shapes)
        raise failure

    def _export(self, dynamic_shapes: Any, inputs: Inputs | None = None) -> ExportedProgram:
        try:
            with self._hidden.as_buffers(), warnings.catch_warnings():
                # PyTorch tells the user to make such state a buffer, which `HiddenState` does.
                warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
                return _export(self._module, inputs or self._inputs, dynamic_shapes)
        except UsageError:
            raise
        except PtekitError as error:
            if self._hidden.promoted:
                raise self._hidden.refusal(f"as one, {error}") from error
            raise

    def _checked(self, program: ExportedProgram, dynamic_shapes: Any) -> ExportedProgram:
        """Compares a program with the module, and returns it with the sizes for which it is valid."""
        check_inputs(program)
        _refuse_training(self._module, program)
        fidelity = Fidelity(self._module, program, self._inputs)
        fidelity.check_state(self._hidden)
        dims = dims_of_inputs(self._module, *self._inputs, self._shapes)
        return fidelity.with_settled_domain(dims, partial(self._export, dynamic_shapes))


def _attempt(trace: Callable[[], ExportedProgram]) -> ExportedProgram | PtekitError:
    """Returns the traced program, or the error that tracing raised."""
    try:
        return trace()
    except PtekitError as error:
        return error


def trace_call(module: torch.nn.Module, method: str, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    """Traces any method of a module, and does not compare the trace with the module."""
    with MODULE_FORWARD.applied(getattr(module, method), on=module):
        return _export(
            module,
            _normalized_inputs(inputs, module),
            resolve_dynamic_shapes(dynamic_shapes or None, module, inputs),
        )


def resolve_dynamic_shapes(dynamic_shapes: Any, module: torch.nn.Module, inputs: Inputs) -> Any:
    """Returns the dynamic shapes as a pytree, which is independent of the example tensors' identity."""
    if not isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        return dynamic_shapes
    try:
        return dynamic_shapes.dynamic_shapes(module, *inputs)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the model does not take these inputs: {first_line(error)}") from error


def check_eval_mode(module: torch.nn.Module) -> None:
    """Refuses a module that has dropout, or a norm with running statistics, in training mode."""
    for name, child in module.named_modules():
        is_random = isinstance(child, DropoutBase) and child.p > 0
        if child.training and (is_random or (isinstance(child, NormBase) and child.track_running_stats)):
            where = f"{type(child).__name__} {name}".strip()
            raise UsageError(f"the model's {where} is in training mode: call model.eval() first")


def check_inputs(program: ExportedProgram) -> None:
    """Refuses a program with an input that is not on the CPU, or that has an unbounded size."""
    refuse_long_recurrences(program.graph)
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


def _normalized_inputs(inputs: Inputs, module: torch.nn.Module) -> Inputs:
    """Copies each input that shares memory with another tensor, or is a strided or offset view.

    Tracing would otherwise specialize the program to that aliasing or those strides.
    """
    seen = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}

    def normalized(tensor: torch.Tensor) -> torch.Tensor:
        storage = storage_of(tensor)
        is_shared = storage in seen
        seen.add(storage)
        if storage is None:
            return tensor
        is_channels_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        if tensor.is_contiguous() or is_channels_last:
            return tensor.detach().clone() if is_shared or tensor.storage_offset() else tensor
        return tensor.detach().contiguous()

    return tree_map_only(torch.Tensor, normalized, inputs)


def _export(module: torch.nn.Module, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with (
            inner_assignments_stored(module),
            tracing_data_dependence(),
            sequences_kept_whole(),
            fixed_sizes_located(_running_model_line),
            cheap_stack_traces(),
        ):
            return torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes)
    except PtekitError:
        raise
    except Exception as error:
        # This is how `torch.export` fails when an input or a buffer is assigned to a buffer.
        if "copy__default" in str(error):
            with (
                suppress(Exception),
                assignments_copied(module),
                inner_assignments_stored(module),
                sequences_kept_whole(),
            ):
                return torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes)
        raise PtekitError(f"torch.export cannot trace the model: {cause_and_line(error)}") from error


def _running_model_line() -> traceback.FrameSummary | None:
    """Returns the line of the model that is being traced now, if tracing is inside the model."""
    inside = takewhile(lambda entry: entry[0].f_code is not _export.__code__, traceback.walk_stack(None))
    return model_frame(traceback.StackSummary.extract(list(inside)[::-1]))


def _refuse_training(module: torch.nn.Module, program: ExportedProgram) -> None:
    by_path = dict(module.named_modules(remove_duplicate=False))
    for node in training_calls(program):
        enclosing = modules(node)
        path = enclosing[-1][0] if enclosing else ""
        if by_path.get(path, module).training:
            raise UsageError(f"{describe(node)} is in training mode: call model.eval() first")
