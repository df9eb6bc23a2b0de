"""The inputs to try: the examples, then the same values cut or repeated to other dynamic sizes."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_unflatten

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.program.trial_shapes import Shapes, trial_shapes
from ptekit.frontend.inspection.findings import Method
from ptekit.frontend.tracing import describe_inputs, exported_methods

# Positional and keyword arguments.
Inputs = tuple[Any, Any]


def shapes_from_model(model: Any, example_inputs: Any, dynamic_shapes: Any) -> list[Shapes]:
    if isinstance(model, ExportedProgram):
        return trial_shapes(model)
    return (
        trial_shapes(exported_methods(model, example_inputs, dynamic_shapes)["forward"])
        if dynamic_shapes
        else []
    )


def list_calls(example: Inputs, method: Method, trials: list[Shapes]) -> list[Inputs]:
    """With no `trials`, only the bounds are known to be valid sizes."""
    leaves, structure = tree_flatten(example)
    if len(leaves) != len(method.inputs):
        raise UsageError(f"{method.name} takes {len(method.inputs)} inputs, and the model has {len(leaves)}")
    given: Shapes = [list(leaf.shape) if torch.is_tensor(leaf) else None for leaf in leaves]
    for position, (leaf, value) in enumerate(zip(leaves, method.inputs, strict=True)):
        if value.shape is not None and not (torch.is_tensor(leaf) and _fits(leaf, value)):
            raise UsageError(
                f"input {position} of {method.name} is {value}, "
                f"and the model's is {describe_inputs(leaf)}. Give the inputs that it was exported with"
            )
    others = [shapes for shapes in trials or [[value.shape for value in method.inputs]] if shapes != given]
    resized = [list(map(_resized, leaves, shapes)) for shapes in others]
    fitting = (
        each
        for each in resized
        if all(
            value.shape is None or _fits(leaf, value) for leaf, value in zip(each, method.inputs, strict=True)
        )
    )
    return [example, *(tree_unflatten(each, structure) for each in fitting)]


def _fits(tensor: torch.Tensor, value: Any) -> bool:
    if str(tensor.dtype) != f"torch.{value.type}" or tensor.dim() != len(value.shape):
        return False
    return all(
        size <= limit if value.is_dynamic else size == limit
        for size, limit in zip(tensor.shape, value.shape, strict=True)
    )


def _resized(value: Any, shape: list[int] | None) -> Any:
    """Its own elements stay valid as indices and masks, where random ones would not."""
    if shape is None or not torch.is_tensor(value) or len(shape) != value.dim() or not value.numel():
        return value
    for axis, size in enumerate(shape):
        value = value.index_select(axis, torch.arange(size) % value.shape[axis])
    return value
