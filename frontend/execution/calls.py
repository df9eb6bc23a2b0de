"""Reads the INPUT files of `ptekit run` and `ptekit profile`. None of their forms can run code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wording import counted
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.program import Program
from ptekit.frontend.execution.sample_checks import (
    another_export_text,
    is_from_another_export,
    usual_tolerance,
)
from ptekit.frontend.records.contents import Method, Value
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.samples import origin_of, read_samples
from ptekit.frontend.sources.inputs.arrays import read_array, read_arrays
from ptekit.frontend.sources.inputs.images import read_image

_NO_PREPROCESSING = "the file has no preprocessing, so images are stretched to fit, with pixels from 0 to 1"


@dataclass(frozen=True)
class Expected:
    """Eager's outputs, from a samples file."""

    samples: Path
    outputs: list[Any]
    # How far a program may be from them, over the largest output. None if they are another export's.
    tolerance: float | None


@dataclass(frozen=True)
class GivenCall:
    # Of its files.
    title: str
    leaves: list[Any]
    expected: Expected | None = None
    warning: str | None = None


def read_calls(paths: Sequence[Path], program: Program, method: Method) -> list[GivenCall]:
    """Samples files, or `.npz` files, or a file for each tensor input. More of them make more calls."""
    for path in paths:
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
    reader = _Reader(program, method)
    suffixes = {path.suffix.lower() for path in paths}
    if ".ptd" in suffixes:
        return [call for path in paths for call in reader.from_samples(path)]
    if ".npz" in suffixes:
        return [reader.from_archive(path) for path in paths]
    return [reader.from_files(own) for own in reader.divided(paths)]


class _Reader:
    """Makes calls of one method."""

    def __init__(self, program: Program, method: Method) -> None:
        self._program = program
        self._method = method
        self._signature = program.records.signature(method)
        self._constants = self._signature.constants or {}
        inputs = zip(self._signature.input_names, method.inputs, strict=True)
        self._tensors: dict[str, Value] = {name: value for name, value in inputs if value.shape is not None}

    def divided(self, paths: Sequence[Path]) -> list[Sequence[Path]]:
        """The files of each call."""
        count = len(self._tensors)
        if count == 0 and not paths:
            return [[]]
        if count and paths and len(paths) % count == 0:
            return [paths[start : start + count] for start in range(0, len(paths), count)]
        wanted = ", ".join(f"{name} ({value.type}{value.shape})" for name, value in self._tensors.items())
        raise UsageError(
            f"{self._method.name} takes a .npy file or an image for each of: {wanted or 'nothing'}. "
            f"It was given {counted(len(paths), 'file')}. A .npz or a samples file will do too"
        )

    def from_files(self, paths: Sequence[Path]) -> GivenCall:
        preprocessing = self._program.records.preprocessing
        tensors = []
        warning = None
        for path, (name, value) in zip(paths, self._tensors.items(), strict=True):
            if path.suffix.lower() == ".npy":
                tensors.append(read_array(path, name, value))
                continue
            tensors.append(read_image(path, preprocessing or Preprocessing(), value))
            if not preprocessing and value.type != "uint8":
                warning = _NO_PREPROCESSING
        title = ", ".join(map(str, paths)) or self._method.name
        return GivenCall(title, self._with_constants(tensors), warning=warning)

    def from_archive(self, path: Path) -> GivenCall:
        return GivenCall(str(path), self._with_constants(read_arrays(path, self._tensors)))

    def from_samples(self, path: Path) -> list[GivenCall]:
        found = self._program.inspection
        file = self._program.file
        origin = origin_of(path)
        is_foreign = is_from_another_export(origin, file)
        pairs = read_samples(path).get(self._method.name, [])
        try:
            if not pairs:
                raise UsageError(f"it has no samples for {self._method.name}")
            leaves = [self._as_leaves(inputs) for inputs, _ in pairs]
        except UsageError as error:
            cause = (
                another_export_text(path, found.file) if is_foreign else f"{path} does not fit {found.file}"
            )
            raise UsageError(f"{cause}: {error}") from error

        if is_foreign:
            tolerance = None
            warning = f"{another_export_text(path, found.file)}, so its outputs need not be this one's"
        else:
            dtypes = {x.dtype for inputs, outputs in pairs for x in (*inputs, *outputs)}
            tolerance = usual_tolerance(found, file, dtypes, origin)
            warning = None
        return [
            GivenCall(f"call {number} of {path}", leaves[number], Expected(path, outputs, tolerance), warning)
            for number, (_, outputs) in enumerate(pairs)
        ]

    def _with_constants(self, tensors: Sequence[Any]) -> list[Any]:
        """The inputs that are no tensors get the values that they were traced with."""
        remaining = iter(tensors)
        return [
            self._constants.get(at) if value.shape is None else next(remaining)
            for at, value in enumerate(self._method.inputs)
        ]

    def _as_leaves(self, inputs: Sequence[Any]) -> list[Any]:
        """A samples file holds a number as a tensor, and a float in 32 bits."""
        if len(inputs) != len(self._method.inputs):
            raise UsageError(
                f"it has {counted(len(inputs), 'input')}, "
                f"and {self._method.name} takes {', '.join(self._signature.input_names)}"
            )
        leaves = list(inputs)
        for at, value in enumerate(self._method.inputs):
            if value.shape is None and not inputs[at].dim():
                number = inputs[at].item()
                leaves[at] = self._constants.get(at, number) if isinstance(number, float) else number
        checked_inputs(self._signature, leaves, self._method)
        return leaves
