"""Joins a decoder's calls. On one token each does so little that their number counts."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import SLICE, VIEW
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, LINEAR_INT8
from ptekit.backends.vulkan.kernels.state import CAUSAL, READ_CACHE, UPDATE_AND_READ_CACHE, UPDATE_CACHE
from ptekit.backends.vulkan.target import Target


def join_projections(graph: Graph, target: Target) -> None:
    """Queries, keys and values come from one product, which is split into heads once and then sliced."""
    if not any(call.name == UPDATE_CACHE for call in graph.calls):
        return
    reads = Counter([*(read for call in graph.calls for read in call.reads()), *graph.outputs])
    layers = {
        call.results[0]: call for call in graph.calls if call.name in (LINEAR, LINEAR_INT4, LINEAR_INT8)
    }
    siblings: dict[Any, dict[Call, Call]] = defaultdict(dict)
    for call in graph.calls:
        layer = layers.get(call.args["x"]) if call.name == VIEW and reads[call.args["x"]] == 1 else None
        if layer and type(x := layer.args["x"]) is Tensor and _makes_heads(call):
            weights = tuple(getattr(arg, "dtype", arg) for arg in layer.args.values())
            siblings[layer.name, x, weights, call.tensor_results[0].shape[3]][layer] = call
    replacements: dict[Call, list[Call]] = {}
    for group in (group for group in siblings.values() if len(group) > 2):
        joined = _joined(group)
        if all(KERNELS[call.name].fits(call.args, call.tensor_results, target) for call in joined):
            replacements |= {call: [] for pair in group.items() for call in pair}
            replacements[min(group, key=graph.calls.index)] = joined
    graph.calls = [new for call in graph.calls for new in replacements.get(call, [call])]


def _makes_heads(view: Call) -> bool:
    before, after = view.args["x"].shape, view.tensor_results[0].shape
    is_fixed = all(isinstance(size, int) for size in view.args["sizes"])
    return is_fixed and (len(before), len(after)) == (3, 4) and before[:2] == after[:2]


def _joined(views: dict[Call, Call]) -> list[Call]:
    layer, view = next(iter(views.items()))
    # Only the scales of int4 have their outputs last.
    weights = {
        name: Weight.derive(
            partial(_cat, -1 if name == "scales" else 0), *(each.args[name] for each in views)
        )
        for name, arg in layer.args.items()
        if isinstance(arg, Weight)
    }
    parts = [call.tensor_results[0] for call in views.values()]
    edges, (*leading, _, size) = [0, *accumulate(part.bounds[2] for part in parts)], parts[0].shape
    rows, heads = Tensor((*leading, edges[-1] * size)), Tensor((*leading, edges[-1], size))
    handles = tuple(sorted({handle for call in views for handle in call.debug_handles}))
    return [
        replace(layer, args=layer.args | weights, results=[rows], debug_handles=handles),
        replace(view, args={"x": rows, "sizes": [*view.args["sizes"][:2], edges[-1], size]}, results=[heads]),
        *(
            KERNELS[SLICE].call(
                KERNELS[SLICE].bind(heads, 2, start, end, 1), call.results, call.debug_handles
            )
            for call, start, end in zip(views.values(), edges, edges[1:], strict=False)
        ),
    ]


def _cat(axis: int, *parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts, axis)


def join_cache_calls(graph: Graph, _: Target) -> None:
    """Where attention alone reads the caches, and they need no first contents."""
    touches = Counter(
        [*(value for call in graph.calls for value in (*call.reads(), *call.results)), *graph.outputs]
    )
    writers: dict[Any, Call] = {}
    replacements: dict[Call, list[Call]] = {}
    for call in graph.calls:
        if call.name == UPDATE_CACHE and touches[call.args["cache"]] == 2:
            writers[call.args["cache"]] = call
        if call.name != READ_CACHE:
            continue
        query, keys, values, position = list(call.args.values())[:4]
        own = [writers[cache] for cache in (keys, values) if cache in writers]
        rows = [each.args["rows"] for each in own if each.args["position"] is position]
        if len(rows) == 2 and all(type(x) is Tensor and x.shape[1] == query.shape[1] for x in rows):
            kernel = KERNELS[UPDATE_AND_READ_CACHE]
            args = kernel.bind(query, *rows, keys, values, position, 0, *CAUSAL.values())
            handles = tuple(sorted({handle for each in (*own, call) for handle in each.debug_handles}))
            replacements |= {own[0]: [], own[1]: [], call: [kernel.call(args, call.results, handles)]}
    graph.calls = [new for call in graph.calls for new in replacements.get(call, [call])]
