"""The result of `ptekit.lower`."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.device import list_transfers
from ptekit.exir_ext.executorch_internals import data_file_keys, data_files, program_size
from ptekit.exir_ext.partition import Report
from ptekit.frontend.export.overwriting import check_holds_weights, check_no_other_program_needs
from ptekit.frontend.files import Contents, check_outputs, data_path, write_together


class Lowered:
    """An ExecuTorch program, and the report on how it came about."""

    def __init__(
        self, program: ExecutorchProgramManager, report: Report, companions: Mapping[str, bytes] | None = None
    ) -> None:
        self._program = program
        # The files that are saved beside the program, such as a tokenizer, by their suffixes.
        self._companions = companions or {}
        self.report = report
        report.transfers += list_transfers(program)
        report.size_bytes = program_size(program)
        report.data_bytes = sum(map(len, data_files(program).values()))

    @property
    def buffer(self) -> bytes:
        """The contents of the `.pte` file."""
        return self._program.buffer

    @property
    def debug_handle_map(self) -> dict[str, Any]:
        """For each method, a map from instructions to debug handles, as ExecuTorch's Inspector takes it."""
        return self._program.debug_handle_map

    @property
    def delegate_map(self) -> dict[str, Any]:
        """For each method and delegate call, a map from the backend's own identifiers to debug handles."""
        return self._program.delegate_map

    def sha256(self) -> str:
        """Returns the digest of the `.pte` file. Unlike `buffer`, it does not hold the file in memory."""
        digest = hashlib.sha256()
        self._program.write_to_file(SimpleNamespace(write=digest.update))
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str], *, beside: Mapping[Path, bytes] | None = None) -> list[Path]:
        """Writes `m.pte`, `m.ptd` if weights are outside it, a task's tokenizer, and any files `beside`.

        It writes all or none, and returns the paths.
        """
        program = Path(path)
        data = data_files(self._program)
        files: list[tuple[Path, Contents]] = [(program, self._program.write_to_file)]
        for name, contents in data.items():
            suffix = ".ptd" if len(data) == 1 else f".{name.removesuffix('.ptd')}.ptd"
            data_file = data_path(program, suffix)
            keys = data_file_keys(self._program, name)
            check_holds_weights(program, data_file, keys)
            check_no_other_program_needs(program, data_file, keys)
            files.append((data_file, contents.write_to_file))
        files += ((data_path(program, suffix), contents) for suffix, contents in self._companions.items())
        files += (beside or {}).items()
        paths = [path for path, _ in files]
        check_outputs(paths, inputs=())
        write_together(dict(files))
        return paths
