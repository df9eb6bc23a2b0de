"""Decompositions of the reductions over runs of elements. Each compares every position with every run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import MAX_PAIRS, decomposes, largest, size_as_float

aten = torch.ops.aten

# For each reduction, the value that leaves its result unchanged, and the method that computes it.
_REDUCTIONS: dict[str, tuple[float, Callable[..., Tensor]]] = {
    "sum": (0.0, Tensor.sum),
    "mean": (0.0, Tensor.sum),
    "prod": (1.0, Tensor.prod),
    "max": (-math.inf, Tensor.amax),
    "min": (math.inf, Tensor.amin),
}
# These are in the order of PyTorch's numbers for them.
_BAG_MODES = ("sum", "mean", "max")


def _membership(starts: Tensor, ends: Tensor, length: Any) -> Tensor:
    """Says, along a new last axis, whether each position lies in each run."""
    positions = torch.arange(length).float()
    return (positions >= starts.float()[..., None]) & (positions < ends.float()[..., None])


@decomposes(aten.segment_reduce.default, needs_float32=True)
def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    axis %= x.dim()
    if offsets is not None:
        starts, ends = offsets[..., :-1], offsets[..., 1:]
    else:
        assert lengths is not None and indices is None
        ends = lengths.float().cumsum(-1)
        starts = ends - lengths
    assert largest(x.numel() * ends.shape[-1]) <= MAX_PAIRS
    # The axes are those before `axis` flattened, the run, the position, and those after it flattened.
    members = _membership(starts, ends, x.shape[axis]).reshape(-1, ends.shape[-1], x.shape[axis], 1)
    rows = x.reshape(members.shape[0], 1, x.shape[axis], -1)
    identity, method = _REDUCTIONS[reduce]
    terms = rows.where(members, identity)
    if initial is not None:
        terms = torch.cat([torch.full_like(terms[:, :, :1], initial), terms], 2)
    result = method(terms, 2)
    if reduce == "mean":
        counts = members.to(x.dtype).sum(2)
        result = (result / counts).where(counts > 0, math.nan if initial is None else initial)
    return result.reshape(*ends.shape, *x.shape[axis + 1 :])


@decomposes(aten.embedding_bag.default, aten.embedding_bag.padding_idx, needs_float32=True)
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradient: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    includes_last_offset: bool = False,
    padding_index: int | None = None,
) -> tuple[Tensor, ...]:
    """Computes only the first result. The others are for training."""
    assert indices.dim() == 1
    count = indices.shape[0]
    edges = offsets.float()
    starts = edges[:-1] if includes_last_offset else edges
    members = _membership(starts, torch.cat([starts, size_as_float(count, edges.dtype)])[1:], count)
    summed = members
    if padding_index is not None:
        members = summed = members & (indices != padding_index % table.shape[0])
    elif includes_last_offset:
        # If the last offset falls short of the end, PyTorch's plain sum stops there, and all else goes on.
        summed = _membership(starts, edges[1:], count)
    rows = torch.embedding(table, indices)
    shares = summed.to(table.dtype)
    counts = members.to(table.dtype).sum(1, keepdim=True)
    if _BAG_MODES[mode] == "max":
        assert largest(members.numel() * table.shape[1]) <= MAX_PAIRS
        bags = rows.where(members[..., None], -math.inf).amax(1).where(counts > 0, 0.0)
    else:
        assert largest(members.numel()) <= MAX_PAIRS
        sums = (shares if weights is None else shares * weights) @ rows
        bags = sums / counts.clamp(min=1) if _BAG_MODES[mode] == "mean" else sums
    return bags, bags, bags, bags


@decomposes(aten.embedding_renorm.default)
def _renormalize_rows(table: Tensor, indices: Tensor, max_norm: float, power: float) -> Tensor:
    assert largest(table.shape[0] * indices.numel()) <= MAX_PAIRS
    is_used = (torch.arange(table.shape[0])[:, None] == indices.reshape(1, -1)).any(1, keepdim=True)
    norms = torch.linalg.vector_norm(table, power, 1, keepdim=True)
    return (table * (max_norm / (norms + 1e-7))).where(is_used & (norms > max_norm), table)
