"""A model as a task has arranged it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tracing.eager import model_line

# Over the largest logit. Rounding moves whole models by about 1e-5.
_TOLERANCE = 5e-4


@dataclass(frozen=True)
class Script:
    """How to try a method whose calls follow from one another."""

    # Takes the same calls, and gives what the model does with no cache.
    reference: torch.nn.Module
    # Each with words for what it tries.
    calls: Sequence[tuple[str, tuple[torch.Tensor, ...]]]


@dataclass(frozen=True)
class Prepared:
    methods: dict[str, ExportedProgram]
    record: TaskRecord
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    scripts: Mapping[str, Script] = field(default_factory=dict)
    calibration: Any = None
    warnings: Sequence[str] = ()


def traced(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor], lengths: Mapping[int, int]
) -> ExportedProgram:
    """`lengths` has, by position, the inputs whose second axis is dynamic, each with its bound."""
    announce("tracing the model")
    shapes = [
        {1: torch.export.Dim.DYNAMIC(min=1, max=lengths[position])} if position in lengths else None
        for position in range(len(inputs))
    ]
    try:
        with torch.no_grad():
            return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes)
    except Exception as error:
        raise PtekitError(
            f"torch.export cannot trace the model: {first_line(error)}{model_line(error)}"
        ) from error


@torch.no_grad()
def first_difference(program: ExportedProgram, script: Script) -> str | None:
    """Where a trace leaves its reference, if it does. The calls change its caches."""
    announce("comparing the cached model with the model itself")
    for purpose, inputs in script.calls:
        (actual,), expected = evaluate(program, inputs), script.reference(*inputs)
        if not (error := float((actual - expected).abs().max() / expected.abs().max())) <= _TOLERANCE:
            return f"with a cache, its logits are off by {error:.1e} of the largest when {purpose}"
    return None
