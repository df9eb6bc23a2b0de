"""Takes a program's samples from the model, as its export arranged and quantized that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.frontend.eager.running import Inputs, as_module, copied, run_eagerly, state_restored
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.quantizing import record_quantized
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.export.tasks import record_prepared_task
from ptekit.frontend.records.samples import SamplesOrigin, samples_file
from ptekit.frontend.tasks.base.prepared import PreparedTask, TaskMethod

# The inputs of a call, and eager's outputs for them.
_Sample = tuple[Inputs, Any]


class SampleCollector:
    """Watches the export of one request, and then writes the contents of its samples file."""

    def __init__(self, request: ExportRequest) -> None:
        self._request = request
        self._task: PreparedTask | None = None
        self._quantized: dict[str, torch.nn.Module] = {}
        self._quantization_digest = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            record_prepared_task.listening(self._keep_task),
            record_quantized.listening(self._keep_quantized),
        ):
            yield

    def samples_file(self, lowered: Lowered) -> bytes:
        if self._task:
            samples = {name: _task_samples(method) for name, method in self._task.methods.items()}
        else:
            module, example = as_module(self._request.model, self._request.example_inputs)
            samples = {"forward": _run(module, [example])}
        for name, module in self._quantized.items():
            samples[name] = _run(module, [inputs for inputs, _ in samples[name]])
        return samples_file(samples, SamplesOrigin(lowered.sha256(), self._quantization_digest))

    def _keep_task(self, task: PreparedTask) -> None:
        self._task = task

    def _keep_quantized(self, methods: Mapping[str, ExportedProgram], digest: str) -> None:
        """Keeps the methods as modules, since the export goes on to change the programs."""
        self._quantized = {name: program.module(check_guards=False) for name, program in methods.items()}
        self._quantization_digest = digest


def _run(module: torch.nn.Module, calls: list[Inputs]) -> list[_Sample]:
    """Runs the calls in order, on copies, since a model may write to its inputs and return its state."""
    with state_restored(module):
        return [(inputs, copied(run_eagerly(module, *copied(inputs)))) for inputs in calls]


@torch.no_grad()
def _task_samples(method: TaskMethod) -> list[_Sample]:
    reference = method.reference
    calls = [call.inputs for call in reference.calls] or [method.example]
    return [((inputs, {}), reference.module(*inputs)) for inputs in calls]
