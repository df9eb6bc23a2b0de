"""Forms of an operator that ExecuTorch does not decompose: PyTorch's own, and a few of ptekit's."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.graph.decompose import trace
from ptekit.exir_ext.graph.operators import aten, aten_op, is_getitem
from ptekit.exir_ext.graph.programs import depends_on_data
from ptekit.exir_ext.torch_internals import reference_decompositions

Tensor = torch.Tensor
_MOST_PIECES = 400


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """With no division, which a GPU rounds as it likes."""
    assert min < max
    scaled, edges = (x.reshape(-1, 1) - min) * bins, torch.arange(bins + 1, dtype=x.dtype) * (max - min)
    is_below = (scaled < edges[1:]) | ((scaled <= edges[-1]) & (torch.arange(bins) == bins - 1))
    return ((scaled >= edges[:-1]) & is_below).to(x.dtype).sum(0)


def _search(
    rows: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    rows = rows if rows.dim() == 1 else rows.unsqueeze(-2)
    is_past = x.unsqueeze(-1) >= rows if right or side == "right" else x.unsqueeze(-1) > rows
    return is_past.sum(-1).to(torch.int32 if out_int32 else torch.int64)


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


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = x.sort(dim) if x.dim() else (x.clone(), torch.zeros((), dtype=torch.int64))
    picked = (each.narrow(dim, k - 1, 1) if x.dim() else each for each in found)
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """NaN sorts last, and wins."""
    length = x.shape[dim] if x.dim() else 1
    (middle, place), (last, last_place) = (_kth(x, k, dim, keepdim) for k in ((length + 1) // 2, length))
    return last.where(last != last, middle), last_place.where(last != last, place)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.histc.default: _histogram,
    aten.searchsorted.Tensor: _search,
    aten.bucketize.Tensor: lambda x, edges, **settings: _search(edges, x, **settings),
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.kthvalue.default: _kth,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
}


def other_form(node: Node) -> GraphModule | None:
    """In ATen's operators, and with the same dtypes. None if there is none for these arguments."""
    op = aten_op(node)
    form = _OWN.get(op) or reference_decompositions().get(op)
    if (
        form is None
        or node.target is not op
        or depends_on_data(node)
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return None
    # A form need not hold for every argument, and says so in any way.
    with suppress(Exception):
        traced = trace(node, form, decompositions=core_decompositions(), functional=True)
        traced.graph.eliminate_dead_code()
        calls = list(pieces(traced))
        is_plain = all(
            piece.target is not op and not str(piece.target).startswith("prims.") for piece in calls
        )
        if is_plain and len(calls) <= _MOST_PIECES and _types(node.meta["val"]) == _types(_results(traced)):
            return traced
    return None


def pieces(traced: GraphModule) -> Iterator[Node]:
    return (node for node in traced.graph.nodes if node.op == "call_function" and not is_getitem(node))


def _results(traced: GraphModule) -> Any:
    return torch.fx.node.map_arg(traced.graph.output_node().args[0], lambda node: node.meta["val"])


def _types(values: Any) -> list[Any]:
    return [(x.dtype, str(x.shape)) for x in (values if isinstance(values, list | tuple) else [values])]
