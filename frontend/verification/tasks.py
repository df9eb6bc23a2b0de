"""Arranges a transformers model again, as the task in a file did."""

import os
from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.tasks.prepared import Call, Prepared, Script
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import Source
from ptekit.frontend.tasks.table import prepare
from ptekit.frontend.verification.oracle import Oracle
from ptekit.frontend.verification.runner import Runner

_SIMULATOR_SECONDS_FOR_A_CALL = 20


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


def affordable_calls(script: Script, oracle: Oracle, runner: Runner, unchecked: list[str]) -> list[Call]:
    """Leaves out the calls that a simulator would take too long over, if it may. The first always stays."""
    if not (runner.is_simulated and script.are_independent):
        return list(script.calls)
    kept = [script.calls[0]]
    for purpose, inputs in script.calls[1:]:
        seconds = runner.seconds_for(oracle.work((inputs, {})))
        if seconds <= _SIMULATOR_SECONDS_FOR_A_CALL:
            kept.append((purpose, inputs))
        else:
            unchecked.append(
                f"the method when {purpose}, which would take the simulator about {seconds:.0f} s"
            )
    return kept
