"""Decompositions of the operators that sort, search, count or accumulate along an axis."""

import math
from functools import partial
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


@decomposes(aten.histogram.bin_ct, needs_float32=True)
def _histogram_with_edges(
    x: Tensor, bins: int = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    assert x.numel() * bins <= MAX_PAIRS
    column = x.reshape(-1, 1)
    low, high = (torch.full((), end, dtype=x.dtype) for end in range) if range else (x.amin(), x.amax())
    margin = torch.where(low == high, 0.5, 0.0)
    low, high = low - margin, high + margin
    numbers = torch.arange(bins + 1, dtype=x.dtype)
    step = (high - low) / bins
    # As `linspace` does, each half is counted from its own end.
    edges = (low + step * numbers).where(numbers < (bins + 1) // 2, high - step * (bins - numbers))
    is_below = (column < edges[1:]) | ((column <= high) & (numbers[1:] == bins))
    is_inside = ((column >= edges[:-1]) & is_below).to(x.dtype)
    counts = (is_inside if weight is None else is_inside * weight.reshape(-1, 1)).sum(0)
    return counts / counts.sum() / (edges[1:] - edges[:-1]) if density else counts, edges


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


def _as_rows(x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, list[int]]:
    """Returns `x` as a matrix whose rows lie along `dim`, and the shape that reducing that axis gives."""
    if dim is None or not x.dim():
        return x.reshape(1, -1), [1] * x.dim() if keepdim else []
    dim %= x.dim()
    shape = [*x.shape[:dim], *([1] if keepdim else []), *x.shape[dim + 1 :]]
    return x.movedim(dim, -1).reshape(-1, x.shape[dim]), shape


def _sort_numbers(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts rows with each NaN taken for infinity. Also returns how many numbers each row has."""
    assert rows.dtype == torch.float32
    is_number = rows == rows
    values, indices = rows.where(is_number, math.inf).sort(dim=1, stable=True)
    return values, indices, is_number.float().sum(1, keepdim=True)


@decomposes(aten.nanmedian.dim, needs_float32=True)
def _nanmedian(x: Tensor, dim: int | None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rows, shape = _as_rows(x, dim, keepdim)
    values, indices, counts = _sort_numbers(rows)
    middle = ((counts.where(counts > 0, rows.shape[1]) - 1) * 0.5).floor().long()
    median = values.gather(1, middle).where(counts > 0, math.nan)
    return median.reshape(shape), indices.gather(1, middle).reshape(shape)


@decomposes(aten.nanmedian.default, needs_float32=True)
def _nanmedian_of_all(x: Tensor) -> Tensor:
    return _nanmedian(x, None)[0]


def _quantile(
    skips_nans: bool,
    x: Tensor,
    shares: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Interpolates linearly. The other ways round a rank, which eager computes in float64."""
    assert interpolation == "linear"
    rows, shape = _as_rows(x, dim, keepdim)
    values, _, counts = _sort_numbers(rows)
    last = (counts - 1).clamp(min=0)
    shares = shares if isinstance(shares, Tensor) else torch.full((), shares)
    ranks = last * shares.reshape(1, -1).clamp(0, 1)
    below, above = (values.gather(1, rank.long()) for rank in (ranks.floor(), ranks.ceil()))
    is_defined = counts > 0 if skips_nans else counts >= rows.shape[1]
    quantiles = (below + (above - below) * (ranks - ranks.floor())).where(is_defined, math.nan)
    return quantiles.T.reshape([*shares.shape, *shape])


decomposes(aten.quantile.default, aten.quantile.scalar, needs_float32=True)(partial(_quantile, False))
decomposes(aten.nanquantile.default, aten.nanquantile.scalar, needs_float32=True)(partial(_quantile, True))


@decomposes(aten.mode.default, needs_float32=True)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the least of the most frequent values, and the last position that has it."""
    rows, shape = _as_rows(x, dim, keepdim)
    assert rows.numel() * rows.shape[1] <= MAX_PAIRS
    counts = (rows[:, None] == rows[..., None]).float().sum(-1)
    values = rows.where(counts >= counts.amax(1, keepdim=True), rows.amax(1, keepdim=True)).amin(1, True)
    positions = torch.arange(rows.shape[1]).float().where(rows == values, 0.0).amax(1)
    return values.reshape(shape), positions.long().reshape(shape)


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
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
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
