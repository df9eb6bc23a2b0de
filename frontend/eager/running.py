"""Runs a model in eager PyTorch, and leaves it as it was."""

import re
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.graph.provenance import is_in_ptekit, is_in_pytorch
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.intervals.interval import is_integer
from ptekit.exir_ext.torch_internals import is_traceable_wrapper_subclass
from ptekit.frontend.eager.detectors import with_fixed_results
from ptekit.frontend.eager.snapshots import Snapshot, is_same

# Positional and keyword arguments.
Inputs = tuple[Any, Any]

# Dynamo, which traces control flow, gives an error's cause on a later line, and may quote it from another.
_EXPLANATION = re.compile(
    r"""^  Explanation: (.*(Reason: |: got \w+\(["']))?(?P<cause>.*?)(\. |\.?["']\)$|$)""", re.MULTILINE
)
_RULES_OF_BRANCHES = (
    "The branches of torch.cond must return new tensors, alike in dtype, rank and layout. "
    "They cannot write to a buffer, or call a recurrent layer"
)


def split_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and keyword arguments in a dict, a sequence or a lone input."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, list | tuple):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


def as_module(model: Any, example_inputs: Any) -> tuple[torch.nn.Module, Inputs]:
    """Returns a callable module and its arguments, for a module or an ExportedProgram."""
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise UsageError(
            f"the model must be a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}"
        )
    if example_inputs is None:
        inputs = getattr(model, "example_inputs", None)
    else:
        inputs = split_arguments(example_inputs)
    if inputs is None:
        raise UsageError("the model comes with no example inputs, and none were given")
    module = model.module() if isinstance(model, ExportedProgram) else with_fixed_results(model)
    return module, inputs


def is_plain_tensor(weight: torch.Tensor) -> bool:
    """Says whether a weight is no tensor subclass.

    One such as torchao's has few operators, and is never state.
    """
    return not is_traceable_wrapper_subclass(weight)


def copied(values: Any) -> Any:
    """Returns the values with a new copy of each tensor, even of one that appears twice."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def resized(value: Any, shape: list[int] | None) -> Any:
    """Slices or repeats a tensor to a shape, and returns any other value as it is.

    The tensor's own elements stay valid as indices and masks, where random ones would not.
    """
    if shape is None or not torch.is_tensor(value) or len(shape) != value.dim() or not value.numel():
        return value
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = value.index_select(axis, torch.arange(size) % value.shape[axis])
    return value


def varied(inputs: Inputs, seed: int) -> Inputs:
    """Returns other inputs that a model should accept: floats keep their signs, and integers are rolled."""
    generator = torch.Generator().manual_seed(seed)

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.roll(seed, -1) if tensor.dim() else tensor
        noise = torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        # The example may be all zeros, which hide most differences.
        return tensor.detach() * (1 - noise / 2) if tensor.any() else noise

    return tree_map_only(torch.Tensor, vary, inputs)


def with_integers(inputs: Inputs, value: int) -> Inputs:
    """Returns the inputs with every integer tensor filled with `value`."""

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        return torch.full_like(tensor, value) if is_integer(tensor) else tensor

    return tree_map_only(torch.Tensor, filled, inputs)


def run_seeded(module: torch.nn.Module, inputs: Inputs) -> list[Any]:
    """Calls the module on copies of the inputs with a fixed seed, and returns copies of its flat outputs."""
    torch.default_generator.manual_seed(0)
    return copied(tree_leaves(run_eagerly(module, *copied(inputs))))


@torch.no_grad()
def run_eagerly(module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return module(*args, **kwargs)
    except Exception as error:
        raise UsageError(
            f"the model does not run on the inputs ({describe_inputs((args, kwargs))}): "
            f"{cause_and_line(error)}"
        ) from error


def describe_inputs(inputs: Any) -> str:
    leaves = tree_leaves(inputs)
    return ", ".join(
        type_text(leaf.dtype, leaf.shape) if torch.is_tensor(leaf) else repr(leaf) for leaf in leaves
    )


def model_line(error: BaseException) -> str:
    """Returns the innermost line of the model's own code that an error passed through, for a message."""
    frame = model_frame(traceback.extract_tb(error.__traceback__))
    return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}" if frame else ""


def model_frame(stack: traceback.StackSummary) -> traceback.FrameSummary | None:
    """Returns the innermost frame of a stack that is neither PyTorch's nor ptekit's."""
    for frame in reversed(stack):
        if frame.line and not is_in_pytorch(frame.filename) and not is_in_ptekit(frame.filename):
            return frame
    return None


def cause_and_line(error: BaseException) -> str:
    """Describes an error that a model raised, with its own line."""
    explanation = _EXPLANATION.search(str(error))
    if not explanation:
        return f"{first_line(error)}{model_line(error)}"
    rules = f"\n{_RULES_OF_BRANCHES}" if re.search(r"\bcond\b", str(error)) else ""
    return f"{explanation['cause']}{model_line(error)}{rules}"


class _SavedWeight(NamedTuple):
    path: str
    # The module that holds the weight, and the attribute under which it does.
    owner: torch.nn.Module
    attribute: str
    tensor: torch.Tensor
    # A copy of the tensor's elements.
    value: torch.Tensor


@dataclass
class Changes:
    # The model's variables at the start of the block.
    snapshot: Snapshot
    # The names of the weights that changed. The list is filled when the block ends.
    weights: list[str] = field(default_factory=list)


@contextmanager
def state_restored(module: torch.nn.Module, parameters: Container[str] | None = None) -> Iterator[Changes]:
    """Undoes what calls do to buffers, to parameters (all, or those named) and to other variables.

    The random number generator is put back too.
    """
    saved = _saved_weights(module, parameters)
    changes = Changes(Snapshot(module))
    try:
        with torch.random.fork_rng(devices=[]):
            yield changes
    finally:
        for weight in saved:
            if not is_same(getattr(weight.owner, weight.attribute), weight.value):
                changes.weights.append(weight.path)
            if not weight.tensor.equal(weight.value):
                weight.tensor.data.copy_(weight.value)
            setattr(weight.owner, weight.attribute, weight.tensor)
        changes.snapshot.restore()


def _saved_weights(module: torch.nn.Module, parameters: Container[str] | None) -> list[_SavedWeight]:
    saved = []
    for prefix, owner in module.named_modules():
        for name, tensor in (*owner.named_buffers(recurse=False), *owner.named_parameters(recurse=False)):
            path = f"{prefix}.{name}".lstrip(".")
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            if is_plain_tensor(tensor) and (is_buffer or parameters is None or path in parameters):
                saved.append(_SavedWeight(path, owner, name, tensor, tensor.detach().clone()))
    return saved
