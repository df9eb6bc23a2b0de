"""A library's schedules: one for any call, and in a decoder another for a single token."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from ptekit.backends.cuda.computation import Computation, shape_of
from ptekit.backends.cuda.operators.sizes import dynamic_sizes, size_range
from ptekit.backends.cuda.scheduling.steps import Step, steps_of
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of

# A decoder is traced on a few tokens, but most of a prompt's tokens come in far longer chunks.
_TYPICAL_PROMPT = 128


class InputAxis(NamedTuple):
    input: int
    axis: int


class Wiring(NamedTuple):
    """How tensors pass between steps. The library's inputs are numbered first, then each step's results."""

    # For each step, the tensors that it takes, and those of them that no later step needs.
    inputs: list[list[int]]
    released: list[list[int]]
    results: list[int]


@dataclass(frozen=True)
class Schedule:
    """The steps that make up one call of a library."""

    steps: Sequence[Step]
    wiring: Wiring
    # If this is set, the schedule serves only the calls in which that axis has a size of 1.
    token_axis: InputAxis | None = None

    def key(self) -> object:
        """Returns all that the schedule contributes to a library, for the cache."""
        steps = [(step.fingerprint, dict(step.weight_names)) for step in self.steps]
        return steps, self.wiring, self.token_axis


def schedules_of(computation: Computation) -> list[Schedule]:
    """Returns the schedule for any call, and then the one for a single token if there is one."""
    steps = steps_of(computation)
    wiring = _wiring(computation, steps)
    found = _token_count(computation)
    if found is None:
        return [Schedule(steps, wiring)]
    count, axis = found
    _, most = size_range(count)
    typical = {count.node.expr: int(min(most, _TYPICAL_PROMPT))}
    for_prompts = [replace(step, part=replace(step.part, typical_sizes=typical)) for step in steps]
    for_a_token = [replace(step, part=replace(step.part, fixed_sizes={count.node.expr: 1})) for step in steps]
    return [Schedule(for_prompts, wiring), Schedule(for_a_token, wiring, axis)]


def plain_schedule(computation: Computation) -> Schedule:
    """Returns the schedule that runs the whole computation as one step."""
    steps = [Step.of(computation)]
    return Schedule(steps, _wiring(computation, steps))


def _wiring(computation: Computation, steps: Sequence[Step]) -> Wiring:
    numbers: dict[Node, int] = {node: number for number, node in enumerate(computation.inputs)}
    count = len(numbers)
    inputs = []
    for step in steps:
        inputs.append([numbers[node] for node in step.part.inputs])
        numbers |= {node: count + offset for offset, node in enumerate(step.part.results)}
        count += len(step.part.results)
    results = [numbers[node] for node in computation.results]
    last_users = {tensor: user for user, tensors in enumerate(inputs) for tensor in tensors}
    released = [
        [tensor for tensor in tensors if last_users[tensor] == user and tensor not in results]
        for user, tensors in enumerate(inputs)
    ]
    return Wiring(inputs, released, results)


def _token_count(computation: Computation) -> tuple[torch.SymInt, InputAxis] | None:
    """Finds the dynamic size that most linear layers have as their rows, in a model with state.

    Such a model is mostly called with one row, which has kernels of its own.
    """
    if not computation.updates:
        return None
    layers = filter(None, map(layer_of, computation.calls))
    shapes = (shape_of(layer.input) for layer in layers if layer.kind is LayerKind.LINEAR)
    row_counts = Counter(rows for shape in shapes for rows in dynamic_sizes([[math.prod(shape[:-1])]]))
    symbols = [rows for rows, _ in row_counts.most_common() if rows.is_Symbol]
    if not symbols:
        return None
    for number, node in enumerate(computation.inputs):
        for axis, size in enumerate(shape_of(node)):
            if isinstance(size, torch.SymInt) and size.node.expr == symbols[0]:
                lowest, _ = size_range(size)
                # Tracing records a range that starts at 1 as starting at 2.
                return (size, InputAxis(number, axis)) if lowest <= 2 else None
    return None
