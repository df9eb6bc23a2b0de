"""Runs a model in eager PyTorch, and leaves it as it was."""

import copy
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
from ptekit.exir_ext.torch_internals import is_traceable_wrapper_subclass

# Positional and keyword arguments.
Inputs = tuple[Any, Any]

_MODULES_OWN = vars(torch.nn.Module()).keys()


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
    """The innermost line of the model's own code that an error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (
            frame.line
            and not is_in_pytorch(frame.filename)
            and Path(frame.filename).parent != Path(__file__).parent
        ):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


@dataclass
class Changes:
    """By name."""

    weights: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


@contextmanager
def state_restored(module: torch.nn.Module, parameters: Container[str] | None = None) -> Iterator[Changes]:
    """Undoes what calls do to buffers, to parameters (all, or those named) and to plain attributes.

    The random number generator is put back too. What had changed is known after the block.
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
    attributes = [(path, owner, _Attributes(owner)) for path, owner in module.named_modules()]
    changed = Changes()
    try:
        with torch.random.fork_rng(devices=[]):
            yield changed
    finally:
        for path, owner, name, tensor, value in weights:
            if not _is_same(getattr(owner, name), value):
                changed.weights.append(f"{path}.{name}".lstrip("."))
            if not tensor.equal(value):
                tensor.data.copy_(value)
            setattr(owner, name, tensor)
        changed.attributes += (
            f"{path}.{name}".lstrip(".") for path, owner, saved in attributes for name in saved.restore(owner)
        )


class _Attributes:
    """Those of a module that are neither weights nor modules."""

    def __init__(self, owner: torch.nn.Module) -> None:
        self._values = {name: value for name, value in vars(owner).items() if name not in _MODULES_OWN}
        self._contents: dict[str, Any] = {
            name: value.detach().clone() if torch.is_tensor(value) else copy.copy(value)
            for name, value in self._values.items()
            if isinstance(value, torch.Tensor | list | dict)
        }

    def restore(self, owner: torch.nn.Module) -> list[str]:
        """Returns the names of those that had changed. A new one is no state: nothing read it before."""
        changed = [name for name, value in self._values.items() if not _is_same(vars(owner).get(name), value)]
        for name in vars(owner).keys() - self._values.keys() - _MODULES_OWN:
            del vars(owner)[name]
        vars(owner).update(self._values)
        for name, contents in self._contents.items():
            if not _is_same(value := self._values[name], contents):
                changed.append(name)
                if torch.is_tensor(value):
                    value.data.copy_(contents)
                else:
                    value.clear()
                    (value.extend if isinstance(value, list) else value.update)(contents)
        return list(dict.fromkeys(changed))


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if torch.is_tensor(one) and torch.is_tensor(other):
        is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        return is_alike and (one.equal(other) or bool(one.isclose(other, 0, 0, equal_nan=True).all()))
    if isinstance(one, dict) and isinstance(other, dict):
        return _is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, int | float | str) and type(one) is type(other) and one == other
