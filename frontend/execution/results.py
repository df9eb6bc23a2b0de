"""Runs a file on the user's inputs, and says what came out."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.graph.text import type_text
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.calls import Expected, GivenCall, read_calls
from ptekit.frontend.execution.comparison import Tolerance
from ptekit.frontend.execution.program import Program

_CLASSES_LISTED, _VALUES_LISTED = 5, 8


@dataclass(frozen=True)
class Output:
    name: str
    type: str
    # The first few.
    values: list[Any]
    # The likeliest, each with its share of a softmax.
    classes: list[tuple[str, float]] = field(default_factory=list)
    # From a samples file: over the largest value, or what is wrong.
    error: float | str | None = None

    def lines(self) -> list[str]:
        numbers = ", ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in self.values)
        lines = [f"  {self.name}: {self.type}" + ("" if self.classes else f", starting {numbers}")]
        if self.error is not None:
            lines.append(
                f"    it {self.error}"
                if isinstance(self.error, str)
                else f"    within {self.error:.0e} of the sample"
            )
        return lines + [f"    {share:6.1%}  {label}" for label, share in self.classes]


@dataclass
class Results:
    runs_on: str
    # By the title of each call.
    calls: list[tuple[str, list[Output]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    arrays: dict[str, Any] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        calls = [{"inputs": title, "outputs": list(map(asdict, outputs))} for title, outputs in self.calls]
        return {"runs_on": self.runs_on, "calls": calls, "warnings": self.warnings}

    def summary(self) -> str:
        lines = [
            line
            for title, outputs in self.calls
            for line in (title, *(text for each in outputs for text in each.lines()))
        ]
        return "\n".join([*lines, *(f"warning: {text}" for text in self.warnings), f"ran on {self.runs_on}"])

    def as_npz(self) -> bytes:
        np.savez(contents := BytesIO(), **self.arrays)
        return contents.getvalue()


def run_on_files(program: Program, name: str | None, paths: Sequence[Path]) -> Results:
    method, results = program.inspection.method(name), Results(program.runs_on)
    signature, labels = program.records.signature(method), program.labels
    calls, names = read_calls(paths, program, method), signature.result.paths("output")
    warnings = [call.warning for call in calls]
    for call in calls:
        checked_inputs(signature, call.leaves, method)
    for number, call in enumerate(calls):
        values = program.call_flat(method, signature, call.leaves)
        outputs = [
            _described(names[at], value, labels, _error(call, at, value)) for at, value in enumerate(values)
        ]
        results.calls.append((call.title, outputs))
        if call.expected and _is_far(values, call.expected):
            warnings.append(
                f"the outputs are not those in {call.expected.samples}: either that is from another export, "
                f"or {program.inspection.file} is wrong. `ptekit verify` tells which"
            )
        for at, value in enumerate(values):
            if isinstance(value, torch.Tensor | int | float):
                tensor = torch.as_tensor(value)
                key = f"output_{at}" if len(calls) == 1 else f"call_{number}_output_{at}"
                results.arrays[key] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    results.warnings += dict.fromkeys(filter(None, warnings))
    return results


def _is_far(values: Sequence[Any], expected: Expected) -> bool:
    """Another export's samples have been pointed out already, and samples may have inputs alone."""
    if expected.tolerance is None or not expected.outputs:
        return False
    return len(values) != len(expected.outputs) or not Tolerance(expected.tolerance, 0).agree(
        values, expected.outputs
    )


def _error(call: GivenCall, at: int, value: Any) -> float | str | None:
    if not (call.expected and call.expected.outputs):
        return None
    if at >= len(call.expected.outputs):
        return "is not in the sample"
    difference = Tolerance(0, 0).compare(value, call.expected.outputs[at])
    return difference.fault if difference.error is None else difference.error


def _described(name: str, value: Any, labels: list[str], error: float | str | None) -> Output:
    if not isinstance(value, torch.Tensor):
        return Output(name, type(value).__name__, [value], error=error)
    classes = []
    if (
        value.is_floating_point()
        and value.dim() in (1, 2)
        and value.numel()
        and value.shape[-1] == len(labels)
    ):
        shares, places = (
            value.view(-1, len(labels))[0].float().softmax(0).topk(min(_CLASSES_LISTED, len(labels)))
        )
        classes = [(labels[at], share) for at, share in zip(places.tolist(), shares.tolist(), strict=True)]
    return Output(
        name, type_text(value.dtype, value.shape), value.flatten()[:_VALUES_LISTED].tolist(), classes, error
    )
