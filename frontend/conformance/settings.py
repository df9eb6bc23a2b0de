"""What a conformance run tests, and how. Nothing here imports torch, so that help is instant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ptekit.frontend.export.request import ExportRequest, Model

RUNNERS = ("runtime", "payload")


@dataclass(frozen=True)
class Settings:
    """A backend, with the way in which every case is exported, run and compared."""

    backend: str
    # These two are as for `ptekit.lower`.
    options: Mapping[str, Any] = field(default_factory=dict)
    quantize: str | None = None
    # One of RUNNERS. By default it is the runtime, if there is one here.
    runner: str | None = None
    # The error that is allowed, relative to the largest expected value. By default it is measured.
    rtol: float | None = None

    def request(self, model: Model) -> ExportRequest:
        # Cases are small, and the backend should get all that it accepts of them.
        options = {"keep_small_partitions": True, **self.options}
        return ExportRequest(model, backend=self.backend, options=options, quantize=self.quantize)
