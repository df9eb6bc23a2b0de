"""Turns what the user gave into an ExportedProgram per method."""

import copy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph.programs import input_specs, tensors_of
from ptekit.exir_ext.graph.sizes import is_bounded
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.torch_internals import DropoutBase, NormBase

LOAD_IT = "it holds weights and no model. Build the model, and call its load_state_dict"


def exported_methods(model: Any, example_inputs: Any, dynamic_shapes: Any) -> dict[str, ExportedProgram]:
    if isinstance(model, torch.nn.Module):
        methods = {"forward": _export(model, example_inputs, dynamic_shapes)}
    else:
        methods = dict(model) if isinstance(model, Mapping) else {"forward": model}
        _check_exported(methods)
        if example_inputs is not None or dynamic_shapes is not None:
            raise UsageError("an ExportedProgram has its inputs and shapes already: give neither again")
    for program in methods.values():
        _check_bounded(program)
    return methods


def split_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,), {}


def as_module(model: Any, example_inputs: Any) -> tuple[torch.nn.Module, tuple[Any, Any]]:
    """Something to call, and its arguments and keyword arguments."""
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise UsageError(
            f"the model must be a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}"
        )
    inputs = (
        getattr(model, "example_inputs", None) if example_inputs is None else split_arguments(example_inputs)
    )
    if inputs is None:
        raise UsageError("the model comes with no example inputs, and none were given")
    return model.module() if isinstance(model, ExportedProgram) else model, inputs


@torch.no_grad()
def run_eagerly(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        return module(*args, **kwargs)
    except Exception as error:
        raise UsageError(
            f"the model does not run on the inputs ({describe_inputs((args, kwargs))}): "
            f"{first_line(error)}{_model_line(error)}"
        ) from error


def describe_inputs(inputs: Any) -> str:
    leaves = tree_leaves(inputs)
    return ", ".join(
        type_text(each.dtype, each.shape) if torch.is_tensor(each) else repr(each) for each in leaves
    )


@contextmanager
def buffers_restored(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what calls do to a model's state, whether they write to a buffer or replace it."""
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for owner, name, buffer, value in saved:
            if not buffer.equal(value):
                buffer.detach().copy_(value)
            setattr(owner, name, buffer)


def check_evaluating(module: torch.nn.Module) -> None:
    for name, child in module.named_modules():
        is_random = isinstance(child, DropoutBase) and child.p > 0
        if child.training and (is_random or (isinstance(child, NormBase) and child.track_running_stats)):
            where = f"{type(child).__name__} {name}".strip()
            raise UsageError(f"the model's {where} is in training mode: call model.eval() first")


def _check_exported(methods: Mapping[Any, Any]) -> None:
    if not methods:
        raise UsageError("there is no method to lower: the dict is empty")
    if all(map(torch.is_tensor, methods.values())):
        raise UsageError(f"this is a state dict: {LOAD_IT}")
    for name, program in methods.items():
        if not isinstance(name, str) or not isinstance(program, ExportedProgram):
            raise UsageError(
                "the model must be a torch.nn.Module, an ExportedProgram, or a dict of ExportedPrograms by "
                f"method name, but {name!r} is a {type(program).__name__}"
            )
        if program.dialect == "EDGE":
            raise UsageError(f"{name!r} is an edge program: give the one that torch.export returned")


def _export(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if example_inputs is None:
        raise UsageError("a module needs example inputs, as in ptekit.lower(model, (x,))")
    check_evaluating(module)
    announce("tracing the model")
    args, kwargs = split_arguments(example_inputs)
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        # If eager fails too, the fault is the inputs'.
        with buffers_restored(module):
            run_eagerly(module, *copy.deepcopy((args, kwargs)))
        raise PtekitError(
            f"torch.export cannot trace the model: {first_line(error)}{_model_line(error)}"
        ) from error


def _model_line(error: Exception) -> str:
    """The innermost line of the model's own code that an error passed through."""
    libraries = (Path(torch.__file__).parent, Path(__file__))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


def _check_bounded(program: ExportedProgram) -> None:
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
