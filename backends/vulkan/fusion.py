"""Exact rewrites of the typed graph that save calls. A rule in `ops/` sees no readers, so it cannot."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.graph import Call, Constant, Extents, Graph, Tensor, drop_unused_calls
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION
from ptekit.exir_ext.verdict import Refusal, require

_HEADS_FIRST = [0, 2, 1, 3]
_ARITHMETIC = {f"aten.{operation}.Tensor": operation for operation in ("add", "sub", "mul", "div")}


def fuse_calls(graph: Graph, limits: Extents) -> None:
    """Each rewrite is offered every call in turn. It gives calls that end in the same result, or refuses."""
    for rewrite in (_fold_arithmetic, _fuse_clamp, _split_after_permuting):
        context, calls = _Context(graph, limits), []
        for call in graph.calls:
            try:
                replacement = rewrite(context, call)
            except Refusal:
                replacement = [call]
            calls += replacement
            context.makers |= {result: each for each in replacement for result in each.results}
        graph.calls = list(dict.fromkeys(calls))
        drop_unused_calls(graph)


class _Context:
    def __init__(self, graph: Graph, limits: Extents) -> None:
        self.makers: dict[Any, Call] = {}
        # Calls that several rewrites may ask for. Each is made once.
        self.shared: dict[Any, list[Call]] = {}
        self._limits = limits
        self._reads = Counter([*(read for call in graph.calls for read in call.reads()), *graph.outputs])

    def count_reads(self, value: Tensor) -> int:
        return self._reads[value]

    def sole_maker(self, value: Any, *names: str) -> Call:
        """The call that made a value which has one reader. It must be one of `names`."""
        require(
            isinstance(value, Tensor) and value in self.makers and self._reads[value] == 1, "it is shared"
        )
        require(self.makers[value].name in names, "another call made it")
        return self.makers[value]

    def call(self, name: str, args: list[Any], replaced: list[Call], result: Any) -> Call:
        """A new call, if the runtime can make it, that does the work of `replaced`."""
        kernel = KERNELS[name]
        kernel.infer(args)
        require(kernel.options(args, [result], self._limits), "it fits no storage")
        handles = sorted({handle for call in replaced for handle in call.debug_handles})
        return Call(name, args, [result], tuple(handles))


def _fold_arithmetic(context: _Context, call: Call) -> list[Call]:
    """(x·w + b) * s + t = x·(w * s) + (b * s + t), for constants s and t with a value per output channel."""
    require(call.name in _ARITHMETIC, "it is no arithmetic on tensors")
    operation = _ARITHMETIC[call.name]
    left, right = call.args[:2]
    alpha = call.args[2] if operation in ("add", "sub") else 1
    is_reversed = isinstance(left, Constant)
    x, constant = (right, left) if is_reversed else (left, right)
    require(isinstance(constant, Constant) and not (is_reversed and operation == "div"), "it is not affine")
    last = context.sole_maker(x, LINEAR, CONVOLUTION, PERMUTE, VIEW)
    layer = (
        last if last.name in (LINEAR, CONVOLUTION) else context.sole_maker(last.args[0], LINEAR, CONVOLUTION)
    )
    require(layer.name == LINEAR or not layer.args[6], "a transposed weight has its outputs second")
    source, weight, bias, *settings = layer.args
    channels, axis = weight.shape[0], _channel_axis(layer, last)
    is_per_channel = axis is not None and constant.data.numel() == constant.size(axis) == channels
    require(
        constant.rank <= x.rank and (is_per_channel or constant.data.numel() == 1),
        "it varies along other axes",
    )

    values, one = constant.data.flatten().double(), torch.ones(1).double()
    signed = -alpha if operation == "sub" else alpha
    if operation in ("mul", "div"):
        scale, shift = values if operation == "mul" else 1 / values, 0 * one
    else:
        scale, shift = (signed * one, values) if is_reversed else (one, signed * values)
    if not scale.equal(one):
        weight = Constant(weight.data * scale.float().view(-1, *[1] * (weight.rank - 1)))
    if bias is not None or shift.any():
        bias = Constant(((0 if bias is None else bias.data) * scale + shift).float().expand(channels))
    is_finite = all(each is None or each.data.sum().isfinite() for each in (weight, bias))
    require(is_finite, "an infinity would turn into NaN")
    args = [source, weight, bias, *settings]
    if last is layer:
        return [context.call(layer.name, args, [layer, call], call.results[0])]
    folded = context.call(layer.name, args, [layer, call], replace(last.args[0]))
    return [folded, context.call(last.name, [*folded.results, *last.args[1:]], [last], call.results[0])]


def _channel_axis(layer: Call, last: Call) -> int | None:
    """Where a layer's output channels are, counted from the end, in the result of `last`."""
    axis = -1 if layer.name == LINEAR else -3
    if last.name == PERMUTE:
        return last.args[1].index(len(last.args[1]) + axis) - len(last.args[1])
    before, after = (
        result.shape[axis:] for result in (*layer.results, *last.results) if isinstance(result, Tensor)
    )
    return axis if before == after else None


def _fuse_clamp(context: _Context, call: Call) -> list[Call]:
    """Where folding has left a convolution next to one."""
    require(call.name == "aten.clamp.default", "it is no clamp")
    convolution = context.sole_maker(call.args[0], CONVOLUTION)
    args = [*convolution.args, *map(float, call.args[1:])]
    return [context.call(CLAMPED_CONVOLUTION, args, [convolution, call], call.results[0])]


def _split_after_permuting(context: _Context, call: Call) -> list[Call]:
    """Queries, keys and values that are slices of one tensor become heads together, and are sliced after."""
    require(call.name == PERMUTE and call.args[1] == _HEADS_FIRST, "it is another permute")
    view = context.sole_maker(call.args[0], VIEW)
    part = context.sole_maker(view.args[0], SLICE)
    whole, axis, start, end, step = part.args
    require(isinstance(whole, Tensor) and (whole.rank, axis, step) == (3, 2, 1), "it is another slice")
    *leading, heads, size = call.args[0].shape
    width = whole.shape[2]
    require(
        all(isinstance(number, int) and number >= 0 for number in (start, end, width, size)), "it is dynamic"
    )
    require([*whole.shape[:2]] == leading and width % size == start % size == 0, "it cuts through a head")
    require(
        context.count_reads(whole) * (end - start) == width > end - start, "it is not cut into equal parts"
    )

    if (whole, size) not in context.shared:
        joined = Tensor((*leading, width // size, size), dtype=whole.dtype)
        swapped = replace(joined, shape=tuple(joined.shape[axis] for axis in _HEADS_FIRST))
        viewed = context.call(VIEW, [whole, [*view.args[1][:2], width // size, size]], [view], joined)
        context.shared[whole, size] = [viewed, context.call(PERMUTE, [joined, _HEADS_FIRST], [call], swapped)]
    *_, permuted = calls = context.shared[whole, size]
    taken = [permuted.results[0], 1, start // size, start // size + heads, 1]
    return [*calls, context.call(SLICE, taken, [part, view, call], call.results[0])]
