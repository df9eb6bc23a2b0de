"""The result of `ptekit.lower`."""

import os
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.device import list_transfers
from ptekit.exir_ext.executorch_internals import program_size
from ptekit.exir_ext.partition import Report
from ptekit.frontend.files import write_atomically


class Lowered:
    """An ExecuTorch program, and the report on how it came about."""

    def __init__(self, program: ExecutorchProgramManager, report: Report) -> None:
        self._program = program
        self.report = report
        report.transfers = list_transfers(program)
        report.size_bytes = program_size(program)

    @property
    def buffer(self) -> bytes:
        """The contents of the `.pte` file."""
        return self._program.buffer

    @property
    def debug_handle_map(self) -> dict[str, Any]:
        """Per method, from an instruction to its debug handle, as ExecuTorch's Inspector takes it."""
        return self._program.debug_handle_map

    @property
    def delegate_map(self) -> dict[str, Any]:
        """Per method and delegate call, from the backend's own identifiers to debug handles."""
        return self._program.delegate_map

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the program atomically, and returns the paths written."""
        write_atomically(Path(path), self._program.write_to_file)
        return [Path(path)]
