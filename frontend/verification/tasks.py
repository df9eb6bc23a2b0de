"""Arranges a transformers model again, as the task in a file did."""

import os
from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.tasks.prepared import Prepared
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import Source
from ptekit.frontend.tasks.table import prepare


def prepared_again(path: str | os.PathLike[str], model: Any, calibration: Any) -> Prepared | None:
    """None for a file with no task."""
    if (record := TaskRecord.stored_in(PteFile.open(path))) is None:
        if isinstance(model, str | os.PathLike):
            raise UsageError(
                f"{path} was not exported for a task, so give the model itself, and not its name"
            )
        return None
    source = model if isinstance(model, Source) else Source(model)
    source = replace(source, dtype=getattr(torch, str(record.settings.get("dtype", "float32")), None))  # type: ignore[arg-type]
    quantize = "int4" if record.is_self_calibrated else None
    return prepare(
        TaskRequest(record.task, source, record.context, quantize, calibration, wants_tokenizer=False)
    )
