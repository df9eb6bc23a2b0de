"""Takes a program's samples from the model as its lowering arranged and quantized it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.frontend.lowered import Lowered
from ptekit.frontend.models import Model
from ptekit.frontend.samples import Origin, samples_file
from ptekit.frontend.shrinking import record_quantized
from ptekit.frontend.tasks.prepared import Prepared
from ptekit.frontend.tasks.table import record_prepared
from ptekit.frontend.tracing.eager import Inputs, copied, run_eagerly, state_restored


class Sampler:
    def __init__(self, model: Model) -> None:
        self._model, self._digest = model, ""
        self._prepared: list[Prepared] = []
        self._quantized: dict[str, torch.nn.Module] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with record_prepared.listening(self._prepared.append), record_quantized.listening(self._keep):
            yield

    def samples_file(self, lowered: Lowered) -> bytes:
        calls = self._calls()
        for name, module in self._quantized.items():
            with state_restored(module):
                calls[name] = [
                    (inputs, copied(run_eagerly(module, *copied(inputs)))) for inputs, _ in calls[name]
                ]
        return samples_file(calls, Origin(lowered.sha256(), self._digest))

    def _calls(self) -> dict[str, list[tuple[Inputs, Any]]]:
        if not self._prepared:
            return {"forward": [self._model.run_example()]}
        return {
            name: [((inputs, {}), outputs) for inputs, outputs in pairs]
            for name, pairs in self._prepared[0].sample_calls().items()
        }

    def _keep(self, methods: Mapping[str, ExportedProgram], digest: str) -> None:
        """As modules, since the lowering goes on to change the programs."""
        self._quantized = {name: program.module(check_guards=False) for name, program in methods.items()}
        self._digest = digest
