"""Remembers what the linear layers of a lazy model gave for each row of their input.

A check runs a model and its trace on the same tokens, and calibration may run them once more. Nearly all of
that time would go to reading the same weights again, and multiplying them by the same rows.
"""

import hashlib
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ptekit.exir_ext.offload.lazy_tensor import LazyTensor, in_memory, linear, replacing_linear
from ptekit.exir_ext.offload.linear import is_large_linear
from ptekit.exir_ext.offload.mapped_files import Spill, release_pages

# The distance up to which two rows count as the same, relative to their length.
_ROUNDING = 1e-5
# Rows are compared by this many random projections, which keep distances to within a small factor.
_PROJECTIONS = 16
# A layer remembers only so many rows, which bounds the use of the disk.
_MOST_ROWS = 256
# `cdist`'s other form loses the digits that tell near rows apart.
_WITHOUT_MATMUL = "donot_use_mm_for_euclid_dist"


class _Product(NamedTuple):
    """One multiplication of some rows by a weight."""

    digest_of_rows: bytes
    # It waits in a temporary file, unless it is small.
    result: torch.Tensor


@dataclass
class _KnownRows:
    """The rows that one weight has been multiplied by."""

    spill: Spill
    products: list[_Product] = field(default_factory=list)
    # The projections of all their rows, in the same order. In float64, no square of them underflows.
    keys: torch.Tensor = field(default_factory=lambda: torch.empty(0, _PROJECTIONS, dtype=torch.float64))

    def add(self, rows: torch.Tensor, keys: torch.Tensor, result: torch.Tensor) -> None:
        if len(self.keys) + len(keys) <= _MOST_ROWS and keys.isfinite().all():
            moved = self.spill.moved(result)
            # The caller may overwrite its own.
            self.products.append(_Product(_digest(rows), moved.clone() if moved is result else moved))
            self.keys = torch.cat([self.keys, keys])

    def find(self, keys: torch.Tensor) -> list[int | None]:
        """Returns the position of the known row that each key stands for, if there is one."""
        if not self.products:
            return [None] * len(keys)
        distances, nearest = torch.cdist(keys, self.keys, compute_mode=_WITHOUT_MATMUL).min(1)
        found = zip(nearest.tolist(), distances.tolist(), keys.norm(dim=1).tolist(), strict=True)
        return [
            position if distance <= _ROUNDING * length < math.inf else None
            for position, distance, length in found
        ]

    def copy_results(self, positions: Sequence[int | None], target: torch.Tensor) -> None:
        """Fills each row of `target` for which `find` gave a position."""
        known = {row: position for row, position in enumerate(positions) if position is not None}
        start = 0
        for _, result in self.products:
            here = range(start, start + result.shape[0])
            sources = {row: position - start for row, position in known.items() if position in here}
            if sources:
                target[list(sources)] = result[list(sources.values())]
                release_pages(result)
            start = here.stop


@dataclass
class _Cache:
    """What is known of one checkpoint's weights."""

    spill: Spill = field(default_factory=Spill)
    # By a weight's storage, and then by the view of it. So a weight that a call builds is soon forgotten.
    rows: WeakKeyDictionary[object, dict[object, _KnownRows]] = field(default_factory=WeakKeyDictionary)


# A checkpoint's weights all have the same `Spill`, which stands for it here.
_caches: WeakKeyDictionary[Spill, _Cache] = WeakKeyDictionary()


def caching_rows() -> AbstractContextManager[None]:
    """Makes each linear layer with a lazy weight compute a row only once within the block.

    Two rows count as the same if only rounding tells them apart. One that differs by more is computed, so a
    fault still reaches the model's output. The last bits depend on earlier calls, so none may go into a file.
    """
    return replacing_linear(_linear_of_new_rows)


def exact_linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns the bits that `linear` would. They are looked up if `caching_rows` saw this very input."""
    known = _known_rows(input, weight)
    count = input.shape[:-1].numel()
    if known and (candidates := [each for each in known.products if len(each.result) == count]):
        digest = _digest(_as_rows(input))
        for digest_of_rows, result in candidates:
            if digest_of_rows == digest:
                copy = result.clone()
                release_pages(result)
                return _as_output(copy, input, bias)
    return linear(input, weight, bias)


def forget_rows(weight: torch.Tensor) -> None:
    """Frees the memory and the disk of what is known of a weight, and of all others from its checkpoint."""
    if isinstance(weight, LazyTensor):
        _caches.pop(weight.shared.spill, None)


def _linear_of_new_rows(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    known = _known_rows(input, weight)
    if known is None:
        return linear(input, weight, bias)
    rows = _as_rows(input)
    keys = (rows @ _projection(rows.shape[1])).double()
    positions = known.find(keys)
    new = [row for row, position in enumerate(positions) if position is None]
    if len(new) == len(positions):
        result = linear(rows, weight)
        known.add(rows, keys, result)
    else:
        result = rows.new_empty(len(rows), len(weight))
        known.copy_results(positions, result)
        if new:
            result[new] = computed = linear(rows[new], weight)
            known.add(rows[new], keys[new], computed)
    return _as_output(result, input, bias)


def _known_rows(input: torch.Tensor, weight: torch.Tensor) -> _KnownRows | None:
    """Returns what is known of a weight, or None for a call that is small or whose weight may change."""
    if not isinstance(weight, LazyTensor) or weight.shared.is_written or not is_large_linear(input, weight):
        return None
    if weight.shared.spill not in _caches:
        _caches[weight.shared.spill] = _Cache()
    cache = _caches[weight.shared.spill]
    views = cache.rows.setdefault(weight.shared, {})
    if weight.geometry not in views:
        views[weight.geometry] = _KnownRows(cache.spill)
    return views[weight.geometry]


def _as_rows(input: torch.Tensor) -> torch.Tensor:
    return in_memory(input).reshape(-1, input.shape[-1]).contiguous()


def _as_output(result: torch.Tensor, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is not None:
        result += bias
    return result.view(*input.shape[:-1], -1)


def _digest(rows: torch.Tensor) -> bytes:
    return hashlib.sha256(rows.detach().numpy().data).digest()


@lru_cache(maxsize=16)
def _projection(width: int) -> torch.Tensor:
    return torch.randn(width, _PROJECTIONS, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
