"""Reads the INPUT files of `ptekit run` and `ptekit profile`. None of their forms can run code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.wording import counted
from ptekit.frontend.inspection.findings import Method
from ptekit.frontend.interface.images import Preprocessing
from ptekit.frontend.interface.signature import Signature
from ptekit.frontend.samples import read_samples


@dataclass(frozen=True)
class GivenCall:
    # Of its files.
    title: str
    leaves: list[Any]
    # Eager's outputs, from a samples file.
    expected: list[Any] | None = None
    warning: str | None = None


def read_calls(paths: Sequence[Path], file: PteFile, method: Method, signature: Signature) -> list[GivenCall]:
    """A file for each tensor input. More of them make more calls."""
    for path in paths:
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
    if any(path.suffix.lower() == ".ptd" for path in paths):
        return [call for path in paths for call in _from_samples(path, method, signature)]
    names = signature.input_names
    places = [at for at, value in enumerate(method.inputs) if value.shape is not None]
    if len(paths) % len(places) or not paths if places else paths:
        wanted = ", ".join(
            f"{names[at]} ({method.inputs[at].type}{method.inputs[at].shape})" for at in places
        )
        raise UsageError(
            f"{method.name} takes a .npy file or an image for each of: {wanted or 'nothing'}. "
            f"It was given {counted(len(paths), 'file')}. A samples file will do too"
        )
    preprocessing, calls = Preprocessing.stored_in(file), []
    for start in range(0, len(paths), len(places)) if places else [0]:
        own, warning = paths[start : start + len(places)], None
        leaves = [(signature.constants or {}).get(at) for at in range(len(names))]
        for at, path in zip(places, own, strict=True):
            if path.suffix.lower() == ".npy":
                leaves[at] = _array(path)
                continue
            leaves[at] = (preprocessing or Preprocessing()).read(path, method.inputs[at])
            if not preprocessing and method.inputs[at].type != "uint8":
                warning = (
                    "the file has no preprocessing, so images are stretched to fit, with pixels from 0 to 1"
                )
        calls.append(GivenCall(", ".join(map(str, own)) or method.name, leaves, warning=warning))
    return calls


def _array(path: Path) -> Any:
    try:
        return np.load(path)
    except (EOFError, OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} as an array: {first_line(error)}") from error


def _from_samples(path: Path, method: Method, signature: Signature) -> list[GivenCall]:
    if not (pairs := read_samples(path).get(method.name)):
        raise UsageError(f"{path} has no samples for {method.name}")
    calls = []
    for number, (inputs, outputs) in enumerate(pairs):
        if len(inputs) != len(method.inputs):
            raise UsageError(
                f"{path} has {counted(len(inputs), 'input')}, "
                f"and {method.name} takes {', '.join(signature.input_names)}"
            )
        leaves = [
            x.item() if value.shape is None and not x.dim() else x
            for x, value in zip(inputs, method.inputs, strict=True)
        ]
        # A samples file holds a float in 32 bits.
        leaves = [
            (signature.constants or {}).get(at, x) if isinstance(x, float) else x
            for at, x in enumerate(leaves)
        ]
        calls.append(GivenCall(f"call {number} of {path}", leaves, outputs))
    return calls
