"""The calls to try: the examples, then values of verify's own, at each size that is worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.program.trial_shapes import Shapes
from ptekit.exir_ext.torch_internals import dims_of_inputs
from ptekit.frontend.eager.running import Inputs, describe_inputs, resized
from ptekit.frontend.export.tracing.modules import resolved
from ptekit.frontend.records.contents import Method
from ptekit.frontend.verification import values

EXAMPLE, OWN = "the example", "own values"


@dataclass
class Proposal:
    origin: str
    # The first that the model accepts is used.
    candidates: list[Inputs]


def asked_shapes(module: torch.nn.Module, example: Inputs, dynamic_shapes: Any) -> list[Shapes]:
    """The ends of the ranges as the user wrote them, whatever tracing made of those."""
    try:
        dims = dims_of_inputs(module, *example, resolved(dynamic_shapes, module, example))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"dynamic_shapes does not match the inputs: {first_line(error)}") from error

    def at(end: str, leaf: Any, own: dict[int, Any]) -> list[int] | None:
        if not torch.is_tensor(leaf):
            return None
        ends = (getattr(own.get(axis), end, None) for axis in range(leaf.dim()))
        return [
            max(size, 1) if isinstance(size, int) else given
            for size, given in zip(ends, leaf.shape, strict=True)
        ]

    leaves = tree_flatten(example)[0]
    return [[at(end, *pair) for pair in zip(leaves, dims, strict=True)] for end in ("max", "min") if dims]


def check_example(example: Inputs, method: Method) -> None:
    leaves = tree_flatten(example)[0]
    if len(leaves) != len(method.inputs):
        raise UsageError(f"{method.name} takes {len(method.inputs)} inputs, and the model has {len(leaves)}")
    for position, (leaf, value) in enumerate(zip(leaves, method.inputs, strict=True)):
        if not _fits(leaf, value):
            raise UsageError(
                f"input {position} of {method.name} is {value}, "
                f"and the model's is {describe_inputs(leaf)}. Give the inputs that it was exported with"
            )


def proposals(example: Inputs, method: Method, trials: list[Shapes]) -> list[Proposal]:
    """With no `trials`, only the bounds are known to be valid sizes."""
    leaves = tree_flatten(example)[0]
    given: Shapes = [list(leaf.shape) if torch.is_tensor(leaf) else None for leaf in leaves]
    found = [Proposal(EXAMPLE, [example]), own_values(example, 0), own_values(example, 1, is_wide=True)]
    tried = [given]
    for shapes in trials or [[value.shape for value in method.inputs]]:
        other = list(map(resized, leaves, shapes))
        if shapes not in tried and all(map(_fits, other, method.inputs)):
            tried.append(shapes)
            found.append(own_values(tree_unflatten(other, tree_flatten(example)[1]), len(found)))
    return found


def own_values(like: Inputs, seed: int, *, is_wide: bool = False) -> Proposal:
    leaves, structure = tree_flatten(like)
    made = values.candidates(leaves, seed, is_wide=is_wide)
    return Proposal(OWN, [tree_unflatten(each, structure) for each in made])


def further(example: Inputs, count: int) -> Iterator[Proposal]:
    return (own_values(example, 100 + number) for number in range(count))


def _fits(leaf: Any, value: Any) -> bool:
    if value.shape is None:
        return True
    if (
        not torch.is_tensor(leaf)
        or str(leaf.dtype) != f"torch.{value.type}"
        or leaf.dim() != len(value.shape)
    ):
        return False
    return all(
        size <= limit if value.is_dynamic else size == limit
        for size, limit in zip(leaf.shape, value.shape, strict=True)
    )
