"""Reads the FILE of `--calibrate`. None of its forms can run code."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.samples import read_samples


def load_calibration(path: Path, *, may_be_text: bool = False) -> list[Any]:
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
        raise UsageError(f"cannot read the calibration file {path}: {first_line(error)}") from error
    if not isinstance(calls, list | tuple) or not calls:
        raise UsageError(f"the calibration file {path} holds no list with the inputs of each call")
    return list(calls)


def _text(path: Path) -> list[str]:
    return [path.read_text(encoding="utf-8-sig")]


def _saved_by_torch(path: Path) -> Any:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    return list(saved) if torch.is_tensor(saved) else saved


def _saved_by_numpy(path: Path) -> list[Any]:
    """An array for each input, whose first axis counts the calls."""
    saved = np.load(path)
    arrays: Iterable[Any] = [saved] if isinstance(saved, np.ndarray) else saved.values()
    return list(zip(*map(torch.from_numpy, arrays), strict=True))


def _samples(path: Path) -> list[Any]:
    return [tuple(inputs) for pairs in read_samples(path).values() for inputs, _ in pairs if inputs]


_READERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".pt", ".pth"), _saved_by_torch),
    **dict.fromkeys((".npy", ".npz"), _saved_by_numpy),
    ".ptd": _samples,
}
