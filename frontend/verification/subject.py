"""What is being verified: a file, and the model that it is compared with."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ptekit.frontend.export.tasks import TracedTask
from ptekit.frontend.inspection import Inspection
from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.loading import LoadedModel
from ptekit.frontend.verification.methods import MethodUnderTest, pair_methods


@dataclass(frozen=True)
class Subject:
    inspection: Inspection
    # The file's task, if it has one.
    record: TaskRecord | None
    model: LoadedModel
    # These are the arguments of `verify` with the same names.
    data: str | os.PathLike[str] | None
    method: str | None
    calibration: Any

    @property
    def path(self) -> Path:
        return Path(self.inspection.file)

    @property
    def methods(self) -> list[Method]:
        """The methods that may be run."""
        return [method for method in self.inspection.methods if self.method in (None, method.name)]

    def pair_methods(self, task: TracedTask | None = None) -> tuple[list[MethodUnderTest], list[str]]:
        """Returns the methods to check, and a note for each that is left out."""
        if task is None:
            model = self.model
            return pair_methods(self.inspection, model.source, model.example_inputs, self.method, self.data)
        record = task.prepared.record
        # The methods without inputs only return the task's constants.
        computing = [method for method in self.inspection.methods if method.inputs]
        originals = [method for method in computing if record.original_of(method.name) == method.name]
        inspection = replace(self.inspection, methods=originals)
        requested = self.method and record.original_of(self.method)
        methods, left_out = pair_methods(inspection, task.programs, None, requested, self.data)
        prepared = task.prepared.methods
        return [
            replace(
                tested.with_task_reference(prepared[tested.name].reference),
                has_decode_method=len(originals) < len(computing),
            )
            for tested in methods
        ], left_out
