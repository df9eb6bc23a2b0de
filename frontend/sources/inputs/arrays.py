"""Reads NumPy's files, whatever their dtype, byte order and layout. None of them can run code."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.records.contents import Value

# NumPy's letters for booleans, signed and unsigned integers, floats and complex numbers.
NUMERIC_KINDS = "biufc"
_REAL_KINDS = "biuf"


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """Returns a contiguous copy in the machine's own byte order, which is the only one that PyTorch takes."""
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def open_array(path: Path) -> np.ndarray:
    """Maps a `.npy` file into memory, so that one of the wrong size can be refused before it is read."""
    return np.lib.format.open_memmap(path, mode="r")


def is_single_array(path: Path) -> bool:
    """Says whether a file starts as a `.npy` does, whatever its name."""
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


class ArrayArchive:
    """A `.npz` file, whose arrays are read one at a time. It stays open for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self._archive: Any = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True)
        self.names: list[str] = self._archive.files

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._archive[name])

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Returns the shape of an array from its header alone."""
        with self._archive.zip.open(f"{name}.npy") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, _ = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, _ = np.lib.format.read_array_header_2_0(file)
        return shape


def read_array(path: Path, name: str, declared: Value) -> torch.Tensor:
    """Reads a `.npy` file as the input `name` of a method."""
    with _errors_explained(path):
        array = open_array(path)
    return as_input(array, str(path), name, declared)


def read_arrays(path: Path, inputs: Mapping[str, Value]) -> list[torch.Tensor]:
    """Reads a `.npz` file as a method's inputs. Its arrays have their names, or were saved by position."""
    arrays = _arrays_for(list(inputs), path)
    return [
        as_input(array, f"{key} of {path}", name, declared)
        for (key, array), (name, declared) in zip(arrays.items(), inputs.items(), strict=True)
    ]


def open_arrays(path: Path, inputs: list[str]) -> list[np.ndarray]:
    """Returns the one array of a `.npy` file, or those of a `.npz` file in the order of the inputs."""
    if path.suffix.lower() == ".npz":
        return list(_arrays_for(inputs, path).values())
    with _errors_explained(path):
        return [open_array(path)]


def _arrays_for(inputs: list[str], path: Path) -> dict[str, np.ndarray]:
    """Reads each input's array from a `.npz` file, and returns them by their names there."""
    with _errors_explained(path):
        archive = ArrayArchive(path)
        return {key: archive.read(key) for key in _keys_for(inputs, archive.names, path)}


def _keys_for(inputs: list[str], saved: list[str], path: Path) -> list[str]:
    """Returns the name in the archive of each input's array."""
    by_position = [f"arr_{position}" for position in range(len(inputs))]
    if len(saved) == len(inputs) == 1:
        return saved
    for keys in (inputs, by_position):
        if set(keys) == set(saved):
            return keys
    raise UsageError(
        f"{path} holds {', '.join(saved) or 'nothing'}, "
        f"and the inputs are {', '.join(inputs)}: save an array under each of those names"
    )


@contextmanager
def _errors_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot read {path} as an array: {first_line(error)}") from error


def as_input(array: np.ndarray, source: str, name: str, declared: Value) -> torch.Tensor:
    """Converts an array to the input's dtype. Floats may be rounded, and no other value may change."""
    shape = declared.shape or []
    dtype: torch.dtype = getattr(torch, declared.type)
    wanted = f"input {name} is {declared.type_and_shape}"
    if array.ndim != len(shape) or array.size > math.prod(shape):
        raise UsageError(f"{source} has the shape {list(array.shape)}, and {wanted}")
    if array.dtype.kind not in (NUMERIC_KINDS if dtype.is_complex else _REAL_KINDS):
        raise UsageError(f"{source} holds {array.dtype}, and {wanted}")
    is_narrow_integer = array.dtype.kind in "iu" and array.dtype.itemsize <= 2
    if is_narrow_integer and dtype.is_floating_point and not np.isin(array, (0, 1)).all():
        raise UsageError(
            f"{source} holds {array.dtype.name}, as raw pixels and sound do, and {wanted}: "
            "scale it as the model expects, and save it as floats"
        )

    converted, fits = _converted(array, dtype)
    if not fits.all():
        index = [int(coordinate) for coordinate in np.argwhere(~fits)[0]]
        raise UsageError(f"{source} holds {array[tuple(index)]} at {index}, which does not fit: {wanted}")
    return converted


def _converted(array: np.ndarray, dtype: torch.dtype) -> tuple[torch.Tensor, np.ndarray]:
    """Returns the array in that dtype, and whether each element has kept its value."""
    # NumPy lacks bfloat16, so that goes by way of float32, which holds all of its values.
    carrier = torch.float32 if dtype == torch.bfloat16 else dtype
    with np.errstate(all="ignore"):
        cast = np.array(array, dtype=torch.empty(0, dtype=carrier).numpy().dtype, order="C")
        converted = torch.from_numpy(cast).to(dtype)
        result = converted.to(carrier).numpy()
        if array.dtype.kind in "fc" and result.dtype.kind in "fc":
            return converted, np.asarray(np.isfinite(result) | ~np.isfinite(array))
        # A direct comparison rounds large integers to float64, and a round trip hides a change of sign.
        return converted, np.asarray((result == array) & (result.real.astype(array.dtype) == array))
