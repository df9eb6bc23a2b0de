"""Stores calls of a program, inputs and expected outputs, in a form that C++ tests can read."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.executorch_internals import tensor_file, tensors_in
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.files import write_atomically

# Samples from quantized weights store the digest of those weights under this key.
_QUANTIZATION = "quantization"
# The key of a method's measured limit is the method's name and this.
_LIMIT = "/limit"
# The program's digest ends the file, after this mark. A key for it would break readers that visit every key.
_PROGRAM_MARK = b"\0ptekit_program_sha256\0"
_DIGEST_BYTES = 32
_KEY = re.compile(r"(?P<method>.*)/(?P<call>\d+)/(?P<role>input|output)/(?P<position>\d+)")


@dataclass(frozen=True)
class SamplesOrigin:
    """What a samples file records of its export. Each digest is a SHA-256 in hexadecimal, or empty."""

    # The digest of the `.pte`, which names the weights of its `.ptd` by their contents.
    program: str = ""
    # The digest of the quantized weights that gave the outputs.
    quantization: str = ""
    # By method, the error that rounding may cause, relative to the largest output, where it was measured.
    limits: Mapping[str, float] = field(default_factory=dict)


def save_samples(
    path: str | os.PathLike[str],
    calls: Mapping[str, Sequence[tuple[Any, Any]]],
    *,
    program: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a `.ptd`, for ExecuTorch's `FlatTensorDataMap`. `calls` has (inputs, outputs) pairs by method.

    The keys are `METHOD/CALL/input/POSITION` and `METHOD/CALL/output/POSITION`, counted from 0.
    With the `.pte` that they are for as `program`, ptekit notices when they are used with another.
    """
    origin = SamplesOrigin() if program is None else SamplesOrigin(PteFile.open(program).sha256())
    write_atomically(Path(path), samples_file(calls, origin))
    return Path(path)


def read_samples(path: Path) -> dict[str, list[tuple[list[torch.Tensor], list[torch.Tensor]]]]:
    """Reads what `save_samples` wrote: by method, each call's flat inputs and flat outputs."""
    tensors = _tensors(path)
    keys = [match for match in map(_KEY.fullmatch, tensors) if match]
    keys.sort(key=lambda key: (key["method"], int(key["call"]), int(key["position"])))
    calls: dict[str, dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]]] = {}
    for key in keys:
        method_calls = calls.setdefault(key["method"], {})
        inputs, outputs = method_calls.setdefault(key["call"], ([], []))
        values = inputs if key["role"] == "input" else outputs
        values.append(tensors[key.string])
    return {method: list(pairs.values()) for method, pairs in calls.items()}


def is_sample_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def origin_of(path: Path) -> SamplesOrigin:
    tensors = _tensors(path)
    stored = tensors.get(_QUANTIZATION)
    quantization = "" if stored is None else bytes(stored.flatten().byte().tolist()).hex()
    contents = path.read_bytes()
    has_program = contents.endswith(_PROGRAM_MARK, 0, -_DIGEST_BYTES)
    limits = {
        key.removesuffix(_LIMIT): float(limit)
        for key, limit in tensors.items()
        if key.endswith(_LIMIT) and limit.numel() == 1 and limit.isfinite()
    }
    return SamplesOrigin(contents[-_DIGEST_BYTES:].hex() if has_program else "", quantization, limits)


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return tensors_in(path.read_bytes())
    except Exception as error:
        raise UsageError(f"cannot read {path} as a samples file: {first_line(error)}") from error


def samples_file(calls: Mapping[str, Sequence[tuple[Any, Any]]], origin: SamplesOrigin) -> bytes:
    """Returns the bytes of the file that `save_samples` writes."""
    digest = torch.tensor([*bytes.fromhex(origin.quantization)], dtype=torch.uint8)
    tensors = {_QUANTIZATION: digest} if origin.quantization else {}
    tensors |= {method + _LIMIT: torch.tensor(limit) for method, limit in origin.limits.items()}
    for method, pairs in calls.items():
        for number, pair in enumerate(pairs):
            for role, values in zip(("input", "output"), pair, strict=True):
                for position, value in enumerate(tree_leaves(values)):
                    if not isinstance(value, torch.Tensor | int | float):
                        raise UsageError(
                            f"{role} {position} of {method} is {value!r}: samples hold tensors and numbers"
                        )
                    tensors[f"{method}/{number}/{role}/{position}"] = torch.as_tensor(value)
    trailer = _PROGRAM_MARK + bytes.fromhex(origin.program) if origin.program else b""
    return tensor_file(tensors) + trailer
