"""A model as a task has arranged it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tracing.modules import trace_call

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

    @torch.no_grad()
    def sample_calls(self) -> dict[str, list[Any]]:
        """By method, inputs with the model's own outputs."""
        calls = {
            name: [(inputs, script.reference(*inputs)) for _, inputs in script.calls]
            for name, script in self.scripts.items()
        }
        examples = {name: each.example_inputs[0] for name, each in self.methods.items() if name not in calls}
        return {
            name: [(inputs, evaluate(self.methods[name], inputs))] for name, inputs in examples.items()
        } | calls


def dynamic_lengths(inputs: Sequence[torch.Tensor], lengths: Mapping[int, int]) -> list[Any]:
    """`lengths` has, by position, the inputs whose second axis is dynamic, each with its bound."""
    return [
        {1: torch.export.Dim.DYNAMIC(min=1, max=lengths[position])} if position in lengths else None
        for position in range(len(inputs))
    ]


@torch.no_grad()
def traced_decoder(decoder: Any, script: Script, lengths: Mapping[int, int]) -> ExportedProgram:
    """Traces the script's first call, and refuses a trace that leaves the reference in any of them."""
    announce("tracing the model")
    example = script.calls[0][1]
    program = trace_call(decoder, "forward", (example, {}), dynamic_lengths(example, lengths))
    check_cached(lambda *inputs: evaluate(program, inputs)[0], script)
    for name, cache in decoder.named_buffers(recurse=False):
        if name.startswith(("keys_", "values_")):
            cache.zero_()
    return program


@torch.no_grad()
def check_cached(decoder: Callable[..., torch.Tensor], script: Script) -> None:
    announce("comparing the cached model with the model itself")
    for purpose, inputs in script.calls:
        actual, expected = decoder(*inputs), script.reference(*inputs)
        if not (error := float((actual - expected).abs().max() / expected.abs().max())) <= _TOLERANCE:
            raise Refusal(f"with a cache, its logits are off by {error:.1e} of the largest when {purpose}")
