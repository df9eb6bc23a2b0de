"""A model as a task has arranged it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.frontend.tasks.record import TaskRecord

# Over the largest logit. Rounding moves whole models by about 1e-5.
_TOLERANCE = 5e-4

# Words for what the call tries, and its inputs.
Call = tuple[str, tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Script:
    """How to try a method."""

    # Takes the same calls, and has the model's own library answer them.
    reference: torch.nn.Module
    # If there are none, `verify` makes its own from the method's example.
    calls: Sequence[Call] = ()
    # Whether a call may be left out. Those of a decoder follow from one another.
    are_independent: bool = False


@dataclass(frozen=True)
class Prepared:
    methods: dict[str, ExportedProgram]
    record: TaskRecord
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    # There is one for each method.
    scripts: Mapping[str, Script] = field(default_factory=dict)
    calibration: Any = None
    warnings: Sequence[str] = ()

    @torch.no_grad()
    def sample_calls(self) -> dict[str, list[Any]]:
        """By method, inputs with the model's own outputs."""
        found = {}
        for name, script in self.scripts.items():
            calls = [inputs for _, inputs in script.calls] or [self.methods[name].example_inputs[0]]
            found[name] = [(inputs, script.reference(*inputs)) for inputs in calls]
        return found


def dynamic_lengths(inputs: Sequence[torch.Tensor], lengths: Mapping[int, int]) -> list[Any]:
    """`lengths` has, by position, the inputs whose second axis is dynamic, each with its bound."""
    return [
        {1: torch.export.Dim.DYNAMIC(min=1, max=lengths[position])} if position in lengths else None
        for position in range(len(inputs))
    ]


@torch.no_grad()
def first_difference(method: Callable[..., torch.Tensor], script: Script) -> str | None:
    """Describes the first call in which the method leaves the reference, if there is one."""
    for purpose, inputs in script.calls:
        actual = method(*inputs)
        expected = script.reference(*inputs)
        error = float((actual - expected).abs().max())
        largest = float(expected.abs().max())
        if not error <= _TOLERANCE * largest:
            return f"off by {error / (largest or 1):.1e} of the largest when {purpose}"
    return None
