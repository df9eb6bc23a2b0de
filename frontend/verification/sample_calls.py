"""Takes a program's samples from the model as it was exported, and measures how far they may be missed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.eager.running import Inputs, as_module, copied, run_eagerly, state_restored
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.comparison import EXACT
from ptekit.frontend.export.lowered import Lowered
from ptekit.frontend.export.quantizing import record_quantized
from ptekit.frontend.export.request import ExportRequest
from ptekit.frontend.export.tasks import record_prepared_task
from ptekit.frontend.inspection.reading import read_methods
from ptekit.frontend.records.samples import SamplesOrigin, samples_file
from ptekit.frontend.tasks.base.prepared import PreparedTask, TaskMethod
from ptekit.frontend.verification.comparing import declared_approximations
from ptekit.frontend.verification.emulation import rounds_activations
from ptekit.frontend.verification.reference_model import ReferenceModel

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
        modules = dict(self._quantized)
        if self._task:
            samples = {name: _task_samples(method) for name, method in self._task.methods.items()}
        else:
            module, example = as_module(self._request.model, self._request.example_inputs)
            samples = {"forward": _run(module, [example])}
            modules.setdefault("forward", module)
        for name, module in self._quantized.items():
            samples[name] = _run(module, _inputs_of(samples[name]))
        limits = _measured_limits(lowered, modules, samples)
        return samples_file(samples, SamplesOrigin(lowered.sha256(), self._quantization_digest, limits))

    def _keep_task(self, task: PreparedTask) -> None:
        self._task = task

    def _keep_quantized(self, methods: Mapping[str, ExportedProgram], digest: str) -> None:
        """Keeps the methods as modules, since the export goes on to change the programs."""
        self._quantized = {name: program.module(check_guards=False) for name, program in methods.items()}
        self._quantization_digest = digest


def _measured_limits(
    lowered: Lowered, modules: Mapping[str, torch.nn.Module], samples: Mapping[str, list[_Sample]]
) -> dict[str, float]:
    """Returns a limit for each method whose error depends on the model too much for a fixed one.

    One int8 activation that takes the next step moves many later ones. And `auto` keeps fp16 within the
    user's loss, and not within the usual budget of `force_fp16`.
    """
    chosen = lowered.report.precision.layers if lowered.report.precision else []
    has_chosen_fp16 = any(layer.activations == "fp16" for layer in chosen)
    noisy = [name for name, module in modules.items() if has_chosen_fp16 or rounds_activations(module)]
    limits = {}
    for method in read_methods(PteFile(lowered.buffer)) if noisy else ():
        if method.name in noisy:
            announce(f"measuring what rounding does to {method.name}")
            inputs = _inputs_of(samples[method.name])
            limits[method.name] = _limit(modules[method.name], inputs, declared_approximations(method))
    return limits


def _limit(module: torch.nn.Module, inputs: list[Inputs], approximations: Collection[str]) -> float:
    """Returns the error that `verify` would allow for rounding on these calls, up to one that says little."""
    model = ReferenceModel(module, module)
    with state_restored(module):
        calls = [model.call(each) for each in inputs]
    limit = 0.0
    for call, runs in zip(calls, model.approximated(calls, approximations), strict=True):
        for expected, *rounded in zip(call.outputs, *(run.outputs for run in runs), strict=False):
            limit = max(limit, EXACT.compare(expected, expected, rounded).allowed)
    return min(limit, tolerances.UNINFORMATIVE)


def _inputs_of(samples: list[_Sample]) -> list[Inputs]:
    return [inputs for inputs, _ in samples]


def _run(module: torch.nn.Module, calls: list[Inputs]) -> list[_Sample]:
    """Runs the calls in order, on copies, since a model may write to its inputs and return its state."""
    with state_restored(module):
        return [(inputs, copied(run_eagerly(module, *copied(inputs)))) for inputs in calls]


@torch.no_grad()
def _task_samples(method: TaskMethod) -> list[_Sample]:
    reference = method.reference
    calls = [call.inputs for call in reference.calls] or [method.example]
    return [((inputs, {}), reference.module(*inputs)) for inputs in calls]
