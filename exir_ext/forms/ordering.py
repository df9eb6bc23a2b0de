"""What sorts or counts."""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MOST_PAIRS, form_of

aten = torch.ops.aten


@form_of(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """With no division, which a GPU rounds as it likes."""
    assert min < max and x.numel() * bins <= MOST_PAIRS
    scaled, edges = (x.reshape(-1, 1) - min) * bins, torch.arange(bins + 1, dtype=x.dtype) * (max - min)
    is_below = (scaled < edges[1:]) | ((scaled <= edges[-1]) & (torch.arange(bins) == bins - 1))
    return ((scaled >= edges[:-1]) & is_below).to(x.dtype).sum(0)


@form_of(aten.searchsorted.Tensor)
def _search(
    rows: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    assert x.numel() * rows.shape[-1] <= MOST_PAIRS
    rows = rows if rows.dim() == 1 else rows.unsqueeze(-2)
    is_past = x.unsqueeze(-1) >= rows if right or side == "right" else x.unsqueeze(-1) > rows
    return is_past.sum(-1).to(torch.int32 if out_int32 else torch.int64)


@form_of(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    """`topk` may put equal elements in any order, so each run of them is sorted again, by index."""
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
    rows, length = x.transpose(dim, -1).contiguous(), x.shape[dim]
    values, indices = (rows.int() if x.dtype == torch.bool else rows).topk(length, -1, descending)
    before = torch.cat([values[..., :1], values[..., :-1]], -1)
    runs = ((values != before) & ((values == values) | (before == before))).long().cumsum(-1)
    indices = indices.gather(-1, (runs * length + indices).topk(length, -1, largest=False)[1])
    return rows.gather(-1, indices).transpose(dim, -1), indices.transpose(dim, -1)


@form_of(aten.kthvalue.default)
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = x.sort(dim) if x.dim() else (x.clone(), torch.zeros((), dtype=torch.int64))
    picked = (each.narrow(dim, k - 1, 1) if x.dim() else each for each in found)
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


@form_of(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """NaN sorts last, and wins."""
    length = x.shape[dim] if x.dim() else 1
    (middle, place), (last, last_place) = (_kth(x, k, dim, keepdim) for k in ((length + 1) // 2, length))
    return last.where(last != last, middle), last_place.where(last != last, place)


@form_of(aten.median.default)
def _median_of_all(x: Tensor) -> Tensor:
    return _median(x.flatten(), 0)[0]


@form_of(aten.bucketize.Tensor)
def _bucketize(x: Tensor, edges: Tensor, **settings: Any) -> Tensor:
    return _search(edges, x, **settings)


def _prefixes(x: Tensor, dim: int, fill: float) -> Tensor:
    """For each place, along a new last axis, the elements up to it, from the last to the first."""
    assert x.is_floating_point() and x.numel() * x.shape[dim] <= MOST_PAIRS
    places = torch.arange(x.shape[dim])
    return x.transpose(dim, -1).flip(-1).unsqueeze(-2).where(places.flip(0) <= places[:, None], fill)


def _running_extreme(x: Tensor, dim: int, sign: int) -> tuple[Tensor, Tensor]:
    """Of equal elements, the last counts."""
    values, from_the_end = _prefixes(x * sign, dim, -math.inf).max(-1)
    places = (x.shape[dim] - 1 - from_the_end).minimum(torch.arange(x.shape[dim]))
    return (values * sign).transpose(dim, -1), places.transpose(dim, -1)


form_of(aten.cummax.default)(lambda x, dim: _running_extreme(x, dim, 1))
form_of(aten.cummin.default)(lambda x, dim: _running_extreme(x, dim, -1))
form_of(aten.logcumsumexp.default)(
    lambda x, dim: _prefixes(x, dim, -math.inf).logsumexp(-1).transpose(dim, -1)
)
