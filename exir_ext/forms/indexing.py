"""Decompositions of the operators that read or write by index."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.exir_ext.forms.table import MAX_PAIRS, decomposes

aten = torch.ops.aten

# For each reduction, the value that leaves its result unchanged.
_IDENTITY = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Compares every index with every position along `dim`, and reduces the values that match."""
    indices_per_row = index.shape[dim] if index.dim() else 1
    assert x.is_floating_point() and x.numel() * indices_per_row <= MAX_PAIRS
    rows, indices, values = (torch.atleast_1d(tensor).transpose(dim, -1) for tensor in (x, index, src))
    values = values[tuple(map(slice, indices.shape))]

    # The index may be smaller than `x` along the other axes. It is padded with -1, which matches nothing.
    padding = [0, 0]
    for axis in reversed(range(indices.dim() - 1)):
        padding += [0, rows.shape[axis] - indices.shape[axis]]
    indices = F.pad(indices.float(), padding, value=-1.0)
    values = F.pad(values, padding, value=-1.0)

    matches = indices.unsqueeze(-2) == torch.arange(rows.shape[-1]).float()[:, None]
    counts = matches.to(x.dtype).sum(-1)
    initial = rows if include_self else torch.full_like(rows, _IDENTITY[reduce])
    terms = torch.cat([initial.unsqueeze(-1), values.unsqueeze(-2).where(matches, _IDENTITY[reduce])], -1)
    if reduce == "mean":
        result = terms.sum(-1) / (counts + (1 if include_self else 0))
    else:
        result = getattr(terms, reduce)(-1)
    return result.where(counts > 0, rows).transpose(dim, -1).reshape(x.shape)


@decomposes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **settings: Any) -> Tensor:
    if x.dim():
        trailing_axes = x.dim() - dim % x.dim() - 1
        index = index.reshape(-1, *[1] * trailing_axes)
    else:
        index = index.reshape(())
    return _scatter_reduce(x, dim, index.expand(source.shape), source, reduce, **settings)


@decomposes(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter_reduce(x, dim, index, src, "sum")


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor | float, *, reduce: str) -> Tensor:
    values = src if isinstance(src, Tensor) else torch.full(index.shape, src, dtype=x.dtype)
    return _scatter_reduce(x, dim, index, values, {"add": "sum", "multiply": "prod"}[reduce])


@decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


@decomposes(aten.narrow_copy.default)
def _narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).contiguous()


@decomposes(aten.unbind_copy.int)
def _unbind_copy(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.contiguous() for part in x.unbind(dim)]


@decomposes(aten.resize.default)
def _shrink(x: Tensor, sizes: list[int], *, memory_format: Any = None) -> Tensor:
    assert (
        x.is_contiguous()
        and memory_format in (None, torch.contiguous_format)
        and math.prod(sizes) <= x.numel()
    )
    return x.reshape(-1)[: math.prod(sizes)].reshape(sizes)


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    indices = (mask.flatten().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return source.flatten().index_select(0, indices).reshape(x.shape).where(mask, x)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved = x.movedim((dim1, dim2), (-2, -1))
    steps = torch.arange(src.shape[-1])
    indices = (steps + max(-offset, 0)) * moved.shape[-1] + steps + max(offset, 0)
    return moved.flatten(-2).index_copy(-1, indices, src).reshape(moved.shape).movedim((-2, -1), (dim1, dim2))
