"""Reads a data set's arrays, which may hold the inputs of one call or of many."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.records.contents import Method, Value
from ptekit.frontend.records.samples import read_samples
from ptekit.frontend.sources.inputs.arrays import as_input, open_arrays
from ptekit.frontend.sources.inputs.calibration import load_calibration
from ptekit.frontend.sources.inputs.datasets import Item

# A call's name in messages, and an array for each tensor input.
ArrayCall = tuple[str, list[np.ndarray]]


def array_calls(item: Item, method: Method, inputs: Mapping[str, Value]) -> list[ArrayCall]:
    """Returns the calls that an item holds. `inputs` are the method's tensor inputs, by name."""
    calls = []
    for name, arrays in _stacks(item, method, inputs):
        if len(arrays) != len(inputs):
            raise UsageError(
                f"{name} holds {counted(len(arrays), 'array')}, and the inputs are {', '.join(inputs)}: "
                "give a .npz with an array under each of those names"
            )
        pieces = list(map(_cut, arrays, inputs.values()))
        counts = sorted(set(map(len, pieces)))
        if len(counts) > 1:
            raise UsageError(f"one array of {name} holds {counts[0]} calls, and another {counts[-1]}")
        for number, call in enumerate(zip(*pieces, strict=True)):
            calls.append((name if counts == [1] else f"call {number} of {name}", list(call)))
    if not calls:
        raise UsageError(f"{item.name} holds no inputs for {method.name}")
    return calls


def as_tensors(arrays: list[np.ndarray], inputs: Mapping[str, Value]) -> list[torch.Tensor]:
    """Converts one call's arrays to the dtypes of the inputs."""
    named = zip(arrays, inputs.items(), strict=True)
    return [as_input(array, "it", name, declared) for array, (name, declared) in named]


def _stacks(item: Item, method: Method, inputs: Mapping[str, Value]) -> Iterator[ArrayCall]:
    """Yields the item's arrays as they were saved, before any is cut into calls."""
    if not isinstance(item.value, Path):
        yield item.name, _arrays_in(item.value, inputs)
        return
    suffix = item.value.suffix.lower()
    saved: Any
    if suffix == ".ptd":
        # A samples file also holds each number that the method takes, as a tensor.
        saved = [
            [tensor for tensor, value in zip(leaves, method.inputs, strict=False) if value.shape is not None]
            if len(leaves) == len(method.inputs)
            else leaves
            for leaves, _ in read_samples(item.value).get(method.name, [])
        ]
    elif suffix in (".pt", ".pth"):
        saved = load_calibration(item.value)
    else:
        yield item.name, open_arrays(item.value, list(inputs))
        return
    for number, call in enumerate(saved):
        yield f"call {number} of {item.name}", _arrays_in(call, inputs)


def _arrays_in(call: Any, inputs: Mapping[str, Value]) -> list[np.ndarray]:
    if isinstance(call, Mapping):
        call = [call[name] for name in inputs] if call.keys() >= inputs.keys() else dict(call)
    arrays = []
    for leaf in tree_leaves(call):
        if torch.is_tensor(leaf):
            # NumPy has no bfloat16.
            arrays.append((leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True))
        elif isinstance(leaf, np.ndarray):
            arrays.append(leaf)
    return arrays


def _cut(array: np.ndarray, declared: Value) -> list[np.ndarray]:
    """Cuts an array into calls: along an extra first axis, or into batches that the input can take."""
    shape = declared.shape or []
    if array.ndim == len(shape) + 1:
        return [array[number, ...] for number in range(len(array))]
    if array.ndim == len(shape) - 1:
        return [array[None]]
    if array.ndim == len(shape) > 0 and len(array) > shape[0] > 0:
        return [array[start : start + shape[0]] for start in range(0, len(array), shape[0])]
    return [array]
