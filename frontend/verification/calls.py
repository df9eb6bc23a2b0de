"""Proposes the calls to verify: the example, then random inputs at each shape that is worth trying."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.program.trial_shapes import Shapes
from ptekit.exir_ext.torch_internals import dims_of_inputs
from ptekit.frontend.eager.running import Inputs, describe_inputs, resized
from ptekit.frontend.export.tracing.modules import resolve_dynamic_shapes
from ptekit.frontend.records.contents import Method, Value
from ptekit.frontend.verification import values

# The two origins of a call's inputs, as the result names them.
EXAMPLE = "the example"
RANDOM = "own values"
# The seeds of the extra calls start here, so that they differ from those of `propose_calls`.
_FIRST_EXTRA_SEED = 100


@dataclass
class Proposal:
    """One call to make, with alternative inputs in case the model rejects some."""

    origin: str
    # The first of these that the model accepts is used.
    candidates: list[Inputs]

    @property
    def safest(self) -> Inputs:
        """The candidate that the model is most likely to accept."""
        return self.candidates[-1]


def requested_shapes(module: torch.nn.Module, example: Inputs, dynamic_shapes: Any) -> list[Shapes]:
    """Returns the largest and the smallest shapes as the user wrote them, whatever tracing made of them."""
    try:
        dims = dims_of_inputs(module, *example, resolve_dynamic_shapes(dynamic_shapes, module, example))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"dynamic_shapes does not match the inputs: {first_line(error)}") from error
    if not dims:
        return []
    inputs = list(zip(tree_leaves(example), dims, strict=True))
    return [[_shape_at(bound, leaf, leaf_dims) for leaf, leaf_dims in inputs] for bound in ("max", "min")]


def _shape_at(bound: str, leaf: Any, dims: Mapping[int, Any]) -> list[int] | None:
    """Returns a tensor's shape with each dynamic axis at its "min" or "max", where it has that bound."""
    if not torch.is_tensor(leaf):
        return None
    shape = []
    for axis, example_size in enumerate(leaf.shape):
        size = getattr(dims.get(axis), bound, None)
        shape.append(max(size, 1) if isinstance(size, int) else example_size)
    return shape


def check_example(example: Inputs, method: Method) -> None:
    """Raises a UsageError unless the method takes the example inputs."""
    leaves = tree_leaves(example)
    if len(leaves) != len(method.inputs):
        raise UsageError(f"{method.name} takes {len(method.inputs)} inputs, and the model has {len(leaves)}")
    for position, (leaf, declared) in enumerate(zip(leaves, method.inputs, strict=True)):
        if not _fits(leaf, declared):
            raise UsageError(
                f"input {position} of {method.name} is {declared}, "
                f"and the model's is {describe_inputs(leaf)}. Give the inputs that it was exported with"
            )


def propose_calls(example: Inputs, method: Method, trial_shapes: list[Shapes]) -> list[Proposal]:
    """Returns the example, two random calls at its shapes, and one random call at each other trial shape.

    Without trial shapes, the method's upper bounds are the only other sizes that are known to be valid.
    """
    leaves, structure = tree_flatten(example)
    proposals = [
        Proposal(EXAMPLE, [example]),
        _random_call(example, seed=0),
        _random_call(example, seed=1, is_wide=True),
    ]
    tried: list[Shapes] = [[list(leaf.shape) if torch.is_tensor(leaf) else None for leaf in leaves]]
    upper_bounds = [declared.shape for declared in method.inputs]
    for shapes in trial_shapes or [upper_bounds]:
        resized_leaves = list(map(resized, leaves, shapes))
        if shapes not in tried and all(map(_fits, resized_leaves, method.inputs)):
            tried.append(shapes)
            proposals.append(_random_call(tree_unflatten(resized_leaves, structure), seed=len(proposals)))
    return proposals


def propose_extra_calls(example: Inputs, count: int) -> Iterator[Proposal]:
    """Returns more random calls at the example's shapes, which exercise a model's state."""
    return (_random_call(example, seed=_FIRST_EXTRA_SEED + number) for number in range(count))


def _random_call(like: Inputs, *, seed: int, is_wide: bool = False) -> Proposal:
    leaves, structure = tree_flatten(like)
    candidates = values.random_candidates(leaves, seed, is_wide=is_wide)
    return Proposal(RANDOM, [tree_unflatten(candidate, structure) for candidate in candidates])


def _fits(leaf: Any, declared: Value) -> bool:
    if declared.shape is None:
        return True
    if not torch.is_tensor(leaf):
        return False
    if dtype_name(leaf.dtype) != declared.type or leaf.dim() != len(declared.shape):
        return False
    sizes = zip(leaf.shape, declared.shape, strict=True)
    if declared.is_dynamic:
        return all(size <= bound for size, bound in sizes)
    return all(size == bound for size, bound in sizes)
