"""The result of `ptekit.lower`."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ptekit.exir_ext.device import list_transfers
from ptekit.exir_ext.executorch_internals import data_file_keys, data_files, program_size
from ptekit.exir_ext.partition import Report
from ptekit.frontend.export.overwriting import (
    check_holds_manifest,
    check_holds_weights,
    check_no_other_program_needs,
)
from ptekit.frontend.files import (
    Contents,
    check_outputs,
    data_path,
    data_suffix,
    size_and_sha256,
    write_together,
)
from ptekit.frontend.records.manifest import storage


class Lowered:
    """An ExecuTorch program, and the report on how it came about."""

    def __init__(
        self,
        program: ExecutorchProgramManager,
        report: Report,
        companions: Mapping[str, bytes] | None = None,
        manifest: Mapping[str, Any] | None = None,
    ) -> None:
        self._program = program
        # The files that are saved beside the program, such as a tokenizer, by their suffixes.
        self._companions = companions or {}
        # The manifest as the program holds it.
        self._manifest = manifest
        self.report = report
        report.add_transfers(list_transfers(program))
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
        _, digest = self._size_and_sha256
        return digest

    @property
    def manifest(self) -> dict[str, Any] | None:
        """The contents of `NAME.manifest.json`, for a task or a hub's model."""
        text = self._manifest_text()
        return json.loads(text) if text else None

    def save(self, path: str | os.PathLike[str], *, beside: Mapping[Path, bytes] | None = None) -> list[Path]:
        """Writes `m.pte`, `m.ptd` if weights are outside it, a task's tokenizer, and the manifest.

        It writes these and any files `beside`, all or none, and returns the paths.
        """
        program = Path(path)
        data = data_files(self._program)
        files: list[tuple[Path, Contents]] = [(program, self._program.write_to_file)]
        for name, contents in data.items():
            data_file = data_path(program, data_suffix(name, data))
            keys = data_file_keys(self._program, name)
            check_holds_weights(program, data_file, keys)
            check_no_other_program_needs(program, data_file, keys)
            files.append((data_file, contents.write_to_file))
        files += ((data_path(program, suffix), contents) for suffix, contents in self._companions.items())
        manifest = data_path(program, storage.SUFFIX)
        if text := self._manifest_text():
            check_holds_manifest(program)
            files.append((manifest, text.encode()))
        files += (beside or {}).items()
        paths = [path for path, _ in files]
        check_outputs(paths, inputs=())
        # An earlier program's manifest would tell an app wrong things about this one.
        is_stale = manifest not in paths and storage.holds_manifest(manifest)
        write_together(dict(files))
        if is_stale:
            manifest.unlink(missing_ok=True)
        return paths

    @cached_property
    def _size_and_sha256(self) -> tuple[int, str]:
        return size_and_sha256(self._program.write_to_file)

    def _manifest_text(self) -> str | None:
        if self._manifest is None:
            return None
        return storage.manifest_text(storage.with_program(self._manifest, *self._size_and_sha256))
