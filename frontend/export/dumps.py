"""Writes the graph after each stage of an export, as text."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import program_text
from ptekit.frontend.files import write_atomically


@contextmanager
def dumping_stages(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """A stage that changes nothing gets no file. A failed export leaves those that it reached."""
    if folder is None:
        yield
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    numbers, latest = itertools.count(1), ""

    def write(stage: str, outcome: Any) -> None:
        nonlocal latest
        text = program_text(outcome) if isinstance(outcome, ExportedProgram) else str(outcome)
        if text == latest:
            return
        latest = text
        name = re.sub(r"[^\w-]", "_", stage)[:100]
        write_atomically(Path(folder, f"{next(numbers):03}-{name}.txt"), f"{text}\n".encode(errors="replace"))

    with record_stage.listening(write):
        yield
