"""Reads the FILE of `--calibrate`. None of its forms can run code."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.samples import read_samples
from ptekit.frontend.text_files import read_text

# A task uses the first 8,192 tokens or the first 256 lines of a text.
_MOST_TEXT_BYTES = 4 << 20


def load_calibration(path: Path, *, may_be_text: bool = False) -> Sequence[Any]:
    """The inputs of each call, or else one text."""
    if (read := _READERS.get(path.suffix.lower(), _text if may_be_text else None)) is None:
        raise UsageError(
            f"cannot tell what the calibration file {path} holds: expected {', '.join(_READERS)}"
        )
    if not path.is_file():
        raise UsageError(f"there is no calibration file {path}")
    try:
        calls = read(path)
    except Exception as error:
        raise _unreadable(path, error) from error
    if not isinstance(calls, list | tuple | _Rows) or not calls:
        raise UsageError(f"the calibration file {path} holds no list with the inputs of each call")
    return calls


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"cannot read the calibration file {path}: {first_line(error)}")


class _Rows(Sequence[Any]):
    """Makes each call when it is asked for, so a file that does not fit is refused at its first row."""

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
    """PyTorch takes only the machine's own byte order."""
    return torch.from_numpy(np.asarray(array[number], array.dtype.newbyteorder("="), order="C"))


def _text(path: Path) -> list[str]:
    return [read_text(path, _MOST_TEXT_BYTES)]


def _saved_by_torch(path: Path) -> Any:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return _Rows(len(saved), saved.__getitem__) if torch.is_tensor(saved) else saved


def _saved_by_numpy(path: Path) -> _Rows:
    """The file has an array for each input, whose first axis counts the calls."""
    saved = np.load(path, mmap_mode="c")
    if isinstance(saved, np.ndarray):
        _check_array(saved, len(saved))
        return _Rows(len(saved), lambda number: (_row(saved, number),))

    count = _rows_in(path, saved.files[0]) if saved.files else 0

    @cache
    def array_named(name: str) -> np.ndarray:
        try:
            array = saved[name]
            _check_array(array, count)
        except Exception as error:
            raise _unreadable(path, error) from error
        return array

    return _Rows(count, lambda number: _NamedRow(saved.files, array_named, number))


def _rows_in(path: Path, name: str) -> int:
    """Reads only the header of an array in an archive."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, _, _ = read(file)
    if not shape:
        raise ValueError(f"its array {name} has no axis that counts the calls")
    return shape[0]


def _check_array(array: np.ndarray, count: int) -> None:
    if len(array) != count:
        raise ValueError(f"one array has {count} calls along its first axis, and another has {len(array)}")
    if count:
        # This raises for a dtype that PyTorch lacks, such as text.
        _row(array, 0)


def _samples(path: Path) -> list[Any]:
    return [tuple(inputs) for pairs in read_samples(path).values() for inputs, _ in pairs if inputs]


_READERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".pt", ".pth"), _saved_by_torch),
    **dict.fromkeys((".npy", ".npz"), _saved_by_numpy),
    ".ptd": _samples,
}
