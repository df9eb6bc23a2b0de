"""Reads the file given to `--calibrate`. None of its formats can run code."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.records.samples import read_samples
from ptekit.frontend.sources.inputs.arrays import ArrayArchive, is_single_array, open_array, tensor_of
from ptekit.frontend.sources.inputs.text import read_text

# A task uses the first 8,192 tokens or the first 256 lines of a text.
_MOST_TEXT_BYTES = 4 << 20


def load_calibration(path: Path, *, may_be_text: bool = False) -> Sequence[Any]:
    """Returns the inputs of each calibration call, or for a text file, a list of one text."""
    read = _READERS.get(path.suffix.lower())
    if read is None and may_be_text:
        read = _read_text
    if read is None:
        raise UsageError(
            f"cannot tell what the calibration file {path} holds: "
            f"expected {', '.join(_READERS)}, or a folder of photos"
        )
    if not path.is_file():
        raise UsageError(f"there is no calibration file {path}")
    try:
        calls = read(path)
    except Exception as error:
        raise _unreadable(path, error) from error
    if not isinstance(calls, list | tuple | _LazyCalls) or not calls:
        raise UsageError(f"the calibration file {path} holds no list with the inputs of each call")
    return calls


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"cannot read the calibration file {path}: {first_line(error)}")


class _LazyCalls(Sequence[Any]):
    """A list of calls that are built on demand, so a file that does not fit is refused at its first row."""

    def __init__(self, count: int, call_at: Callable[[int], Any]) -> None:
        self._numbers = range(count)
        self._call_at = call_at

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: Any) -> Any:
        return self._call_at(self._numbers[number])


class _NamedRow(Mapping[str, torch.Tensor]):
    """One row of each array of an archive. An array is read only if its row is asked for."""

    def __init__(self, names: Sequence[str], array_named: Callable[[str], np.ndarray], number: int) -> None:
        self._names = names
        self._array_named = array_named
        self._number = number

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> torch.Tensor:
        return _row(self._array_named(name), self._number)


def _row(array: np.ndarray, number: int) -> torch.Tensor:
    return tensor_of(np.asarray(array[number]))


def _read_text(path: Path) -> list[str]:
    return [read_text(path, _MOST_TEXT_BYTES)]


def _read_torch_file(path: Path) -> Any:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return _LazyCalls(len(saved), saved.__getitem__) if torch.is_tensor(saved) else saved


def _read_numpy_file(path: Path) -> _LazyCalls:
    """Reads an array for each input, whose first axis counts the calls."""
    if is_single_array(path):
        array = open_array(path)
        _check_array(array, len(array))
        return _LazyCalls(len(array), lambda number: (_row(array, number),))

    archive = ArrayArchive(path)
    count = _count_calls(archive)

    @cache
    def array_named(name: str) -> np.ndarray:
        try:
            array = archive.read(name)
            _check_array(array, count)
        except Exception as error:
            raise _unreadable(path, error) from error
        return array

    return _LazyCalls(count, lambda number: _NamedRow(archive.names, array_named, number))


def _count_calls(archive: ArrayArchive) -> int:
    if not archive.names:
        return 0
    shape = archive.shape_of(archive.names[0])
    if not shape:
        raise ValueError(f"its array {archive.names[0]} has no axis that counts the calls")
    return shape[0]


def _check_array(array: np.ndarray, count: int) -> None:
    """Raises an error unless the array has `count` rows that PyTorch can hold."""
    if len(array) != count:
        raise ValueError(f"one array has {count} calls along its first axis, and another has {len(array)}")
    if count:
        # This raises for a dtype that PyTorch lacks, such as text.
        _row(array, 0)


def _read_sample_inputs(path: Path) -> list[Any]:
    calls = chain.from_iterable(read_samples(path).values())
    return [tuple(inputs) for inputs, _ in calls if inputs]


_READERS: dict[str, Callable[[Path], Any]] = {
    ".pt": _read_torch_file,
    ".pth": _read_torch_file,
    ".npy": _read_numpy_file,
    ".npz": _read_numpy_file,
    ".ptd": _read_sample_inputs,
}
