"""Writes the graph after each stage of an export, as text."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import program_text
from ptekit.frontend.files import write_atomically

_MAX_NAME_LENGTH = 100


@contextmanager
def dumping_stages(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Writes a numbered file into the folder for each stage that the block reaches, even if it then fails.

    A stage that changes nothing gets no file.
    """
    if folder is None:
        yield
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    numbers = itertools.count(1)
    latest = ""

    def write(stage: str, graph: object) -> None:
        nonlocal latest
        text = program_text(graph) if isinstance(graph, ExportedProgram) else str(graph)
        if text == latest:
            return
        latest = text
        name = re.sub(r"[^\w-]", "_", stage)[:_MAX_NAME_LENGTH]
        write_atomically(Path(folder, f"{next(numbers):03}-{name}.txt"), f"{text}\n".encode(errors="replace"))

    with record_stage.listening(write):
        yield
