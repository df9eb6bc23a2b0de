"""Decompositions of the operators that sort, search, count or accumulate along an axis."""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MAX_PAIRS, decomposes

aten = torch.ops.aten


@decomposes(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Compares each element with each bin's edges. It does not divide, since GPUs round quotients freely."""
    assert min < max and x.numel() * bins <= MAX_PAIRS
    scaled = (x.reshape(-1, 1) - min) * bins
    edges = torch.arange(bins + 1, dtype=x.dtype) * (max - min)
    # The last bin includes its upper edge.
    is_below = (scaled < edges[1:]) | ((scaled <= edges[-1]) & (torch.arange(bins) == bins - 1))
    return ((scaled >= edges[:-1]) & is_below).to(x.dtype).sum(0)


@decomposes(aten.searchsorted.Tensor)
def _search(
    rows: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    assert x.numel() * rows.shape[-1] <= MAX_PAIRS
    rows = rows if rows.dim() == 1 else rows.unsqueeze(-2)
    is_right_side = right or side == "right"
    is_past = x.unsqueeze(-1) >= rows if is_right_side else x.unsqueeze(-1) > rows
    return is_past.sum(-1).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.sort.default, aten.sort.stable)
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Sorts stably. `topk` may put equal elements in any order, so each run of them is sorted by index."""
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
    rows = x.transpose(dim, -1).contiguous()
    length = x.shape[dim]
    keys = rows.int() if x.dtype == torch.bool else rows
    values, indices = keys.topk(length, -1, descending)
    previous = torch.cat([values[..., :1], values[..., :-1]], -1)
    # Consecutive NaNs are one run, although they compare as unequal.
    starts_run = (values != previous) & ((values == values) | (previous == previous))
    run_numbers = starts_run.long().cumsum(-1)
    _, order = (run_numbers * length + indices).topk(length, -1, largest=False)
    indices = indices.gather(-1, order)
    return rows.gather(-1, indices).transpose(dim, -1), indices.transpose(dim, -1)


@decomposes(aten.kthvalue.default)
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    def pick(ordered: Tensor) -> Tensor:
        kth = ordered.narrow(dim, k - 1, 1) if x.dim() else ordered
        return kth if keepdim else kth.squeeze(dim)

    values, indices = x.sort(dim) if x.dim() else (x.clone(), torch.zeros((), dtype=torch.int64))
    return pick(values), pick(indices)


@decomposes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the lower median, or NaN if a row has one. NaN sorts last, so the last element shows it."""
    length = x.shape[dim] if x.dim() else 1
    middle, middle_index = _kth(x, (length + 1) // 2, dim, keepdim)
    last, last_index = _kth(x, length, dim, keepdim)
    return last.where(last != last, middle), last_index.where(last != last, middle_index)


@decomposes(aten.median.default)
def _median_of_all(x: Tensor) -> Tensor:
    return _median(x.flatten(), 0)[0]


@decomposes(aten.bucketize.Tensor)
def _bucketize(x: Tensor, edges: Tensor, **settings: Any) -> Tensor:
    return _search(edges, x, **settings)


def _prefixes(x: Tensor, dim: int, fill: float) -> Tensor:
    """Returns, along a new last axis, the elements of each position's prefix in reverse order.

    Elements that lie beyond the prefix are replaced by `fill`.
    """
    assert x.is_floating_point() and x.numel() * x.shape[dim] <= MAX_PAIRS
    positions = torch.arange(x.shape[dim])
    return x.transpose(dim, -1).flip(-1).unsqueeze(-2).where(positions.flip(0) <= positions[:, None], fill)


def _running_extreme(x: Tensor, dim: int, sign: int) -> tuple[Tensor, Tensor]:
    """Computes `cummax` if `sign` is 1 and `cummin` if it is -1. Ties go to the last element."""
    values, from_the_end = _prefixes(x * sign, dim, -math.inf).max(-1)
    positions = (x.shape[dim] - 1 - from_the_end).minimum(torch.arange(x.shape[dim]))
    return (values * sign).transpose(dim, -1), positions.transpose(dim, -1)


@decomposes(aten.cummax.default)
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, 1)


@decomposes(aten.cummin.default)
def _cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, -1)


@decomposes(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _prefixes(x, dim, -math.inf).logsumexp(-1).transpose(dim, -1)
