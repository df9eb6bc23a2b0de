"""Stores calls of a program, inputs and expected outputs, in a form that C++ tests can read."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.executorch_internals import tensor_file, tensors_in
from ptekit.frontend.files import write_atomically

# In samples from quantized weights, the bytes of their digest.
_QUANTIZATION = "quantization"


def save_samples(path: str | os.PathLike[str], calls: Mapping[str, Sequence[tuple[Any, Any]]]) -> Path:
    """Writes a `.ptd`, for ExecuTorch's `FlatTensorDataMap`. `calls` has (inputs, outputs) pairs by method.

    The keys are `METHOD/CALL/input/POSITION` and `METHOD/CALL/output/POSITION`, counted from 0.
    """
    write_atomically(Path(path), samples_file(calls))
    return Path(path)


def read_samples(path: Path) -> dict[str, list[tuple[list[torch.Tensor], list[torch.Tensor]]]]:
    """The reverse of `save_samples`, with flat lists."""
    tensors = _tensors(path)
    matches = filter(None, (re.fullmatch(r"(.*)/(\d+)/(input|output)/(\d+)", key) for key in tensors))
    calls: dict[str, dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]]] = {}
    for found in sorted(matches, key=lambda found: (found[1], int(found[2]), int(found[4]))):
        pair = calls.setdefault(found[1], {}).setdefault(found[2], ([], []))
        pair[found[3] == "output"].append(tensors[found[0]])
    return {method: list(pairs.values()) for method, pairs in calls.items()}


def quantization_of(path: Path) -> str:
    """The digest of the quantized weights that gave the outputs, if any did."""
    digest = _tensors(path).get(_QUANTIZATION)
    return "" if digest is None else bytes(digest.flatten().byte().tolist()).hex()


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return tensors_in(path.read_bytes())
    except Exception as error:
        raise UsageError(f"cannot read {path} as a samples file: {first_line(error)}") from error


def samples_file(calls: Mapping[str, Sequence[tuple[Any, Any]]], quantization: str = "") -> bytes:
    digest = torch.tensor([*bytes.fromhex(quantization)], dtype=torch.uint8)
    tensors = {_QUANTIZATION: digest} if quantization else {}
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
