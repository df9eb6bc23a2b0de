"""Reads NumPy's files as the inputs of a method, whatever their dtype, byte order and layout."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.inspection.findings import Value


def read_array(path: Path, name: str, value: Value) -> torch.Tensor:
    """A `.npy` file as the input `name`."""
    with _reading(path):
        # Mapped, so that one of the wrong size is refused before it is read.
        array = np.lib.format.open_memmap(path, mode="r")
    return _as_input(array, str(path), name, value)


def read_arrays(path: Path, inputs: Mapping[str, Value]) -> list[torch.Tensor]:
    """A `.npz` file as these inputs. Its arrays have the inputs' names, or were saved by position."""
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
        by_position = [f"arr_{at}" for at in range(len(inputs))]
        if len(saved.files) == len(inputs) == 1:
            keys = saved.files
        elif set(saved.files) == set(inputs):
            keys = list(inputs)
        elif set(saved.files) == set(by_position):
            keys = by_position
        else:
            raise UsageError(
                f"{path} holds {', '.join(saved.files) or 'nothing'}, "
                f"and the inputs are {', '.join(inputs)}: save an array under each of those names"
            )
        arrays = [np.asarray(saved[key]) for key in keys]
    return [
        _as_input(array, f"{key} of {path}", name, value)
        for key, array, (name, value) in zip(keys, arrays, inputs.items(), strict=True)
    ]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot read {path} as an array: {first_line(error)}") from error


def _as_input(array: np.ndarray, source: str, name: str, value: Value) -> torch.Tensor:
    """Floats are rounded to the input's precision. No other value may change."""
    shape = value.shape or []
    dtype: torch.dtype = getattr(torch, value.type)
    wanted = f"input {name} is {value.type}{shape}{' at most' * value.is_dynamic}"
    if array.ndim != len(shape) or array.size > math.prod(shape):
        raise UsageError(f"{source} has the shape {list(array.shape)}, and {wanted}")
    if array.dtype.kind not in ("biufc" if dtype.is_complex else "biuf"):
        raise UsageError(f"{source} holds {array.dtype}, and {wanted}")
    is_narrow_integer = array.dtype.kind in "iu" and array.dtype.itemsize <= 2
    if is_narrow_integer and dtype.is_floating_point and not np.isin(array, (0, 1)).all():
        raise UsageError(
            f"{source} holds {array.dtype.name}, as raw pixels and sound do, and {wanted}: "
            "scale it as the model expects, and save it as floats"
        )

    converted, fits = _converted(array, dtype)
    if not fits.all():
        index = [int(at) for at in np.argwhere(~fits)[0]]
        raise UsageError(f"{source} holds {array[tuple(index)]} at {index}, which does not fit: {wanted}")
    return converted


def _converted(array: np.ndarray, dtype: torch.dtype) -> tuple[torch.Tensor, np.ndarray]:
    """The array in that dtype, and whether each element has kept its value."""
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
