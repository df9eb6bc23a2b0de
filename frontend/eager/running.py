"""Runs a model in eager PyTorch, and leaves it as it was."""

import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.graph.provenance import is_in_pytorch
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.intervals.interval import is_integer
from ptekit.exir_ext.torch_internals import is_traceable_wrapper_subclass
from ptekit.frontend.eager.snapshots import Snapshot, is_same

# Positional and keyword arguments.
Inputs = tuple[Any, Any]


def split_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,), {}


def as_module(model: Any, example_inputs: Any) -> tuple[torch.nn.Module, Inputs]:
    """Something to call, and its arguments."""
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


def is_plain(weight: torch.Tensor) -> bool:
    """A subclass such as torchao's has few operators, and is never state."""
    return not is_traceable_wrapper_subclass(weight)


def copied(values: Any) -> Any:
    """With memory of its own for each tensor, even for one that appears twice."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def resized(value: Any, shape: list[int] | None) -> Any:
    """Cut or repeated. Its own elements stay valid as indices and masks, where random ones would not."""
    if shape is None or not torch.is_tensor(value) or len(shape) != value.dim() or not value.numel():
        return value
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = value.index_select(axis, torch.arange(size) % value.shape[axis])
    return value


def varied(inputs: Inputs, seed: int) -> Inputs:
    """Returns other inputs that a model should take: floats keep their signs, and integers move round."""
    generator = torch.Generator().manual_seed(seed)

    def vary(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x.roll(seed, -1) if x.dim() else x
        noise = torch.rand(x.shape, generator=generator).to(x.dtype)
        # The example may be all zeros, which hide most differences.
        return x.detach() * (1 - noise / 2) if x.any() else noise

    return tree_map_only(torch.Tensor, vary, inputs)


def with_integers(inputs: Inputs, value: int) -> Inputs:
    return tree_map_only(torch.Tensor, lambda x: torch.full_like(x, value) if is_integer(x) else x, inputs)


def run_seeded(module: torch.nn.Module, inputs: Inputs) -> list[Any]:
    """Returns copies of the results of a call on copies of the inputs, whose random numbers are seeded."""
    torch.default_generator.manual_seed(0)
    return copied(tree_leaves(run_eagerly(module, *copied(inputs))))


@torch.no_grad()
def run_eagerly(module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return module(*args, **kwargs)
    except Exception as error:
        raise UsageError(
            f"the model does not run on the inputs ({describe_inputs((args, kwargs))}): "
            f"{first_line(error)}{model_line(error)}"
        ) from error


def describe_inputs(inputs: Any) -> str:
    leaves = tree_leaves(inputs)
    return ", ".join(
        type_text(each.dtype, each.shape) if torch.is_tensor(each) else repr(each) for each in leaves
    )


def model_line(error: BaseException) -> str:
    """Returns the innermost line of the model's own code that an error passed through, for a message."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not is_in_pytorch(frame.filename) and not _is_frontend(frame.filename):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


def _is_frontend(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parents[1]) and Path(file).parent.name != "tests"


@dataclass
class Changes:
    # The model's variables as the block began.
    snapshot: Snapshot
    # The names of the weights that changed. They are known after the block.
    weights: list[str] = field(default_factory=list)


@contextmanager
def state_restored(module: torch.nn.Module, parameters: Container[str] | None = None) -> Iterator[Changes]:
    """Undoes what calls do to buffers, to parameters (all, or those named) and to other variables.

    The random number generator is put back too.
    """
    weights = [
        (path, owner, name, tensor, tensor.detach().clone())
        for path, owner in module.named_modules()
        for name, tensor in (*owner.named_buffers(recurse=False), *owner.named_parameters(recurse=False))
        if is_plain(tensor)
        if parameters is None
        or f"{path}.{name}".lstrip(".") in parameters
        or not isinstance(tensor, torch.nn.Parameter)
    ]
    changes = Changes(Snapshot(module))
    try:
        with torch.random.fork_rng(devices=[]):
            yield changes
    finally:
        for path, owner, name, tensor, value in weights:
            if not is_same(getattr(owner, name), value):
                changes.weights.append(f"{path}.{name}".lstrip("."))
            if not tensor.equal(value):
                tensor.data.copy_(value)
            setattr(owner, name, tensor)
        changes.snapshot.restore()
