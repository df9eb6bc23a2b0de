"""Runs a file on the user's inputs, and describes the outputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.graph.text import type_text
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.calls import Expected, GivenCall, read_calls
from ptekit.frontend.execution.comparison import EXACT, Tolerance
from ptekit.frontend.execution.detections import KEYS, Detection, are_detections, list_detections
from ptekit.frontend.execution.program import Program

_CLASSES_LISTED = 5
_VALUES_LISTED = 8
_DETECTIONS_LISTED = 10


@dataclass(frozen=True)
class Output:
    """A description of one output of a call."""

    name: str
    type: str
    # The first few elements.
    values: list[Any]
    # The labels of the likeliest classes, each with its probability after a softmax.
    classes: list[tuple[str, float]] = field(default_factory=list)
    # The error against a samples file, relative to the largest value, or else a phrase for what is wrong.
    error: float | str | None = None

    def lines(self) -> list[str]:
        heading = f"  {self.name}: {self.type}"
        if not self.classes:
            numbers = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in self.values)
            heading += f", starting {', '.join(numbers)}"
        lines = [heading]
        if isinstance(self.error, str):
            lines.append(f"    it {self.error}")
        elif self.error is not None:
            lines.append(f"    within {self.error:.0e} of the sample")
        return lines + [f"    {probability:6.1%}  {label}" for label, probability in self.classes]


@dataclass
class Results:
    """The outputs of all the calls that `ptekit run` made."""

    runs_on: str
    # The title and the outputs of each call.
    calls: list[tuple[str, list[Output]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For each call of a detector, by its number, what it found in its first image.
    detections: dict[int, list[Detection]] = field(default_factory=dict)
    # The outputs in full, by their names in an `.npz` file.
    arrays: dict[str, Any] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        calls: list[dict[str, Any]] = [
            {"inputs": title, "outputs": list(map(asdict, outputs))} for title, outputs in self.calls
        ]
        for number, found in self.detections.items():
            calls[number]["detections"] = list(map(asdict, found))
        return {"runs_on": self.runs_on, "calls": calls, "warnings": self.warnings}

    def summary(self) -> str:
        lines = []
        for number, (title, outputs) in enumerate(self.calls):
            lines.append(title)
            for output in outputs:
                lines += output.lines()
            if number in self.detections:
                found = self.detections[number]
                lines.append(f"  {counted(len(found), 'detection')}")
                lines += [f"    {detection}" for detection in found[:_DETECTIONS_LISTED]]
        lines += [f"warning: {warning}" for warning in self.warnings]
        lines.append(f"ran on {self.runs_on}")
        return "\n".join(lines)

    def as_npz(self) -> bytes:
        contents = BytesIO()
        np.savez(contents, **self.arrays)
        return contents.getvalue()


def run_on_files(program: Program, name: str | None, paths: Sequence[Path]) -> Results:
    """Runs the method with this name on each call that the files hold."""
    method = program.inspection.method(name)
    signature = program.records.signature(method)
    labels = program.labels
    output_names = signature.result.paths("output")
    calls = read_calls(paths, program, method)
    # Every call is checked before the first one runs.
    for call in calls:
        checked_inputs(signature, call.leaves, method)

    results = Results(program.runs_on)
    warnings = [call.warning for call in calls if call.warning]
    for number, call in enumerate(calls):
        values = program.call_flat(method, signature, call.leaves)
        outputs = [
            _describe(output_names[position], value, labels, _error_against_sample(call, position, value))
            for position, value in enumerate(values)
        ]
        results.calls.append((call.title, outputs))
        if output_names == [f"output[{key!r}]" for key in KEYS] and are_detections(values):
            results.detections[number] = list_detections(values, labels, call.photo_scale() or (1, 1))
        if call.expected and _differs_from_sample(values, call.expected):
            warnings.append(
                f"the outputs are not those in {call.expected.samples}: either that is from another export, "
                f"or {program.inspection.file} is wrong. `ptekit verify` tells which"
            )
        prefix = "" if len(calls) == 1 else f"call_{number}_"
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor | int | float):
                results.arrays[f"{prefix}output_{position}"] = _as_array(torch.as_tensor(value))
    results.warnings += dict.fromkeys(warnings)
    return results


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _differs_from_sample(values: Sequence[Any], expected: Expected) -> bool:
    # Samples from another export have a warning already, and a sample may hold only inputs.
    if expected.tolerance is None or not expected.outputs:
        return False
    if len(values) != len(expected.outputs):
        return True
    return not Tolerance(expected.tolerance, 0).agree(values, expected.outputs)


def _error_against_sample(call: GivenCall, position: int, value: Any) -> float | str | None:
    if not (call.expected and call.expected.outputs):
        return None
    if position >= len(call.expected.outputs):
        return "is not in the sample"
    difference = EXACT.compare(value, call.expected.outputs[position])
    return difference.fault if difference.error is None else difference.error


def _describe(name: str, value: Any, labels: list[str], error: float | str | None) -> Output:
    if not isinstance(value, torch.Tensor):
        return Output(name, type(value).__name__, [value], error=error)
    return Output(
        name,
        type=type_text(value.dtype, value.shape),
        values=value.flatten()[:_VALUES_LISTED].tolist(),
        classes=_likeliest_classes(value, labels),
        error=error,
    )


def _likeliest_classes(output: torch.Tensor, labels: list[str]) -> list[tuple[str, float]]:
    """Returns the top classes of the first row, if the output has one logit for each label."""
    may_be_logits = output.is_floating_point() and output.dim() in (1, 2) and output.numel() > 0
    if not may_be_logits or output.shape[-1] != len(labels):
        return []
    logits = output.view(-1, len(labels))[0].float()
    probabilities, indices = logits.softmax(0).topk(min(_CLASSES_LISTED, len(labels)))
    return [
        (labels[index], probability)
        for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True)
    ]
