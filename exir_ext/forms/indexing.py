"""Reads and writes by index."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.exir_ext.forms.table import MOST_PAIRS, form_of

aten = torch.ops.aten

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}


@form_of(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    assert x.is_floating_point() and x.numel() * (index.shape[dim] if index.dim() else 1) <= MOST_PAIRS
    rows, places, values = (torch.atleast_1d(each).transpose(dim, -1) for each in (x, index, src))
    values = values[tuple(map(slice, places.shape))]
    spare = [
        each for have, full in zip(places.shape[:-1], rows.shape, strict=False) for each in (full - have, 0)
    ]
    places, values = (F.pad(each, [0, 0, *spare[::-1]], value=-1.0) for each in (places.float(), values))
    is_named = places.unsqueeze(-2) == torch.arange(rows.shape[-1]).float()[:, None]
    counts, own = (
        is_named.to(x.dtype).sum(-1),
        rows if include_self else torch.full_like(rows, _NEUTRAL[reduce]),
    )
    terms = torch.cat([own.unsqueeze(-1), values.unsqueeze(-2).where(is_named, _NEUTRAL[reduce])], -1)
    result = terms.sum(-1) / (counts + int(include_self)) if reduce == "mean" else getattr(terms, reduce)(-1)
    return result.where(counts > 0, rows).transpose(dim, -1).reshape(x.shape)


@form_of(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **settings: Any) -> Tensor:
    along = index.reshape(-1, *[1] * (x.dim() - dim % x.dim() - 1)) if x.dim() else index.reshape(())
    return _scatter_reduce(x, dim, along.expand(source.shape), source, reduce, **settings)


@form_of(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter_reduce(x, dim, index, src, "sum")


@form_of(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@form_of(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return source.flatten().index_select(0, places).reshape(x.shape).where(mask, x)


@form_of(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved, steps = x.movedim((dim1, dim2), (-2, -1)), torch.arange(src.shape[-1])
    places = (steps + max(-offset, 0)) * moved.shape[-1] + steps + max(offset, 0)
    return moved.flatten(-2).index_copy(-1, places, src).reshape(moved.shape).movedim((-2, -1), (dim1, dim2))
