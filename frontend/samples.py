"""Stores calls of a program, inputs and expected outputs, in a form that C++ tests can read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.executorch_internals import tensor_file
from ptekit.frontend.files import write_atomically


def save_samples(path: str | os.PathLike[str], calls: Mapping[str, Sequence[tuple[Any, Any]]]) -> Path:
    """Writes a `.ptd`, for ExecuTorch's `FlatTensorDataMap`. `calls` has (inputs, outputs) pairs by method.

    The keys are `METHOD/CALL/input/POSITION` and `METHOD/CALL/output/POSITION`, counted from 0.
    """
    write_atomically(Path(path), samples_file(calls))
    return Path(path)


def samples_file(calls: Mapping[str, Sequence[tuple[Any, Any]]]) -> bytes:
    tensors = {}
    for method, pairs in calls.items():
        for number, pair in enumerate(pairs):
            for role, values in zip(("input", "output"), pair, strict=True):
                for position, value in enumerate(tree_leaves(values)):
                    if not isinstance(value, torch.Tensor | int | float):
                        raise UsageError(
                            f"{role} {position} of {method} is {value!r}: samples hold tensors and numbers"
                        )
                    tensors[f"{method}/{number}/{role}/{position}"] = torch.as_tensor(value)
    return tensor_file(tensors)
