"""The precisions that `quantize="auto"` chose, and its division of the calibration data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from ptekit.exir_ext.quantization.matching import Sample

# A spread needs two held-out calls. Fitting and steering need one each.
LEAST_CALLS = 4
_LEAST_HELD_OUT = 2
_MOST_HELD_OUT = 64
_MOST_STEERING = 12


@dataclass(frozen=True)
class PrecisionPlan:
    """A file records this, so that `verify` can quantize the model again without a search."""

    # The encoding of each weight, in the order of first use, with its group size.
    encodings: tuple[tuple[str, int | None], ...]
    # The calls that run on int8 activations. Each is a method, and a position among its `int8_candidates`.
    int8_calls: tuple[tuple[str, int], ...]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(tuple(map(tuple, data["encodings"])), tuple(map(tuple, data["int8_calls"])))


class Division(NamedTuple):
    """One method's samples, by what they are used for."""

    # The weights are rounded to suit these.
    fitting: list[Sample]
    # These show what each rounding loses, which the others would understate.
    steering: list[Sample]
    # These judge the choice, and nothing is computed from them.
    held_out: list[Sample]

    @property
    def seen(self) -> list[Sample]:
        return self.fitting + self.steering


def divide(samples: Sequence[Sample]) -> Division:
    """Holds out a third of the samples, and steers by half of the rest. A repeated sample is dropped."""
    distinct = list({_digest(sample): sample for sample in samples}.values())
    if len(distinct) < LEAST_CALLS:
        return Division(distinct, [], [])
    held_out, seen = _take_evenly(distinct, min(max(len(distinct) // 3, _LEAST_HELD_OUT), _MOST_HELD_OUT))
    steering, fitting = _take_evenly(seen, min(len(seen) // 2, _MOST_STEERING))
    return Division(fitting, steering, held_out)


def _take_evenly(samples: Sequence[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Returns `count` samples that are evenly spread, and the others."""
    taken = [len(samples) * (number + 1) // count - 1 for number in range(count)]
    others = [sample for position, sample in enumerate(samples) if position not in taken]
    return [samples[position] for position in taken], others


def _digest(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for value in sample:
        if torch.is_tensor(value):
            digest.update(repr(value.shape).encode())
            elements = value.detach().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(elements.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return digest.digest()
