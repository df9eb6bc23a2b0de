"""Reads the INPUT files of `ptekit run` and `ptekit profile`. None of their formats can run code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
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
from ptekit.frontend.sources.inputs.images import photo_scale, read_image

_NO_PREPROCESSING = "the file has no preprocessing, so images are stretched to fit, with pixels from 0 to 1"


@dataclass(frozen=True)
class Expected:
    """Eager's outputs, from a samples file."""

    samples: Path
    outputs: list[Any]
    # The error allowed, relative to the largest output. It is None if the samples are from another export.
    tolerance: float | None


@dataclass(frozen=True)
class GivenCall:
    """One call of a method, as read from the user's files."""

    # Names the files that the inputs come from.
    title: str
    leaves: list[Any]
    expected: Expected | None = None
    warning: str | None = None
    # If the input is one photo, the factors from the input's columns and rows to the photo's.
    photo_scale: Callable[[], tuple[float, float] | None] = lambda: None


def read_calls(paths: Sequence[Path], program: Program, method: Method) -> list[GivenCall]:
    """Reads calls from samples files, from `.npz` files, or from one file for each tensor input.

    More files than one call needs make more calls.
    """
    for path in paths:
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
    reader = _Reader(program, method)
    suffixes = {path.suffix.lower() for path in paths}
    if ".ptd" in suffixes:
        return [call for path in paths for call in reader.from_samples(path)]
    if ".npz" in suffixes:
        return [reader.from_archive(path) for path in paths]
    return [reader.from_files(call_paths) for call_paths in reader.group_by_call(paths)]


class _Reader:
    """Turns files into calls of one method."""

    def __init__(self, program: Program, method: Method) -> None:
        self._program = program
        self._method = method
        self._signature = program.records.signature(method)
        self._constants = self._signature.constants or {}
        inputs = zip(self._signature.input_names, method.inputs, strict=True)
        self._tensors: dict[str, Value] = {name: value for name, value in inputs if value.shape is not None}

    def group_by_call(self, paths: Sequence[Path]) -> list[Sequence[Path]]:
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
        scales = []
        for path, (name, value) in zip(paths, self._tensors.items(), strict=True):
            if path.suffix.lower() == ".npy":
                tensors.append(read_array(path, name, value))
                continue
            tensors.append(read_image(path, preprocessing or Preprocessing(), value))
            scales.append(partial(photo_scale, path, preprocessing or Preprocessing(), value))
            if not preprocessing and value.type != "uint8":
                warning = _NO_PREPROCESSING
        title = ", ".join(map(str, paths)) or self._method.name
        call = GivenCall(title, self._with_constants(tensors), warning=warning)
        return replace(call, photo_scale=scales[0]) if len(scales) == 1 else call

    def from_archive(self, path: Path) -> GivenCall:
        return GivenCall(str(path), self._with_constants(read_arrays(path, self._tensors)))

    def from_samples(self, path: Path) -> list[GivenCall]:
        inspection = self._program.inspection
        file = self._program.file
        origin = origin_of(path)
        is_foreign = is_from_another_export(origin, file)
        pairs = read_samples(path).get(self._method.name, [])
        try:
            if not pairs:
                raise UsageError(f"it has no samples for {self._method.name}")
            leaves = [self._as_leaves(inputs) for inputs, _ in pairs]
        except UsageError as error:
            if is_foreign:
                cause = another_export_text(path, inspection.file)
            else:
                cause = f"{path} does not fit {inspection.file}"
            raise UsageError(f"{cause}: {error}") from error

        if is_foreign:
            tolerance = None
            warning = f"{another_export_text(path, inspection.file)}, so its outputs need not be this one's"
        else:
            tolerance = usual_tolerance(inspection, file, self._method.name, pairs, origin)
            warning = None
        return [
            GivenCall(f"call {number} of {path}", leaves[number], Expected(path, outputs, tolerance), warning)
            for number, (_, outputs) in enumerate(pairs)
        ]

    def _with_constants(self, tensors: Sequence[Any]) -> list[Any]:
        """Returns all the leaves of a call. A non-tensor input gets the value that it was traced with."""
        remaining = iter(tensors)
        return [
            self._constants.get(position) if value.shape is None else next(remaining)
            for position, value in enumerate(self._method.inputs)
        ]

    def _as_leaves(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns a sample's inputs as the method takes them, and checks them."""
        if len(inputs) != len(self._method.inputs):
            raise UsageError(
                f"it has {counted(len(inputs), 'input')}, "
                f"and {self._method.name} takes {', '.join(self._signature.input_names)}"
            )
        leaves = list(inputs)
        for position, value in enumerate(self._method.inputs):
            # A samples file holds a number as a tensor of rank 0.
            if value.shape is None and inputs[position].dim() == 0:
                number = inputs[position].item()
                if isinstance(number, float):
                    # The file has only 32 bits of a float, so the traced value is preferred.
                    number = self._constants.get(position, number)
                leaves[position] = number
        checked_inputs(self._signature, leaves, self._method)
        return leaves
