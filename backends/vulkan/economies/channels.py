"""Follows channels through joins, slices and shuffles. Their new order goes into the next weights."""

import math
from collections import defaultdict
from functools import partial
from itertools import groupby
from typing import Any

import torch

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing, is_plain
from ptekit.backends.vulkan.economies.layers import channel_axis, is_by_channel, is_dense, picked
from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import CAT, PAD, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.kernels.window import MAX_POOL
from ptekit.backends.vulkan.ops.movement import take, with_rank
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import Refusal, require

_POOLS = (MAX_POOL, "aten.avg_pool2d.default", "aten.upsample_bilinear2d.vec")
# Between a shuffle and the weights that absorb it.
_MOST_STEPS = 8


def fold_channel_orders(graph: Graph, target: Target) -> None:
    with editing(graph, target) as editor:
        tracker = _Tracker(editor)
        for calls in tracker.groups():
            if len(calls) > 1:
                editor.attempt(partial(_regroup, tracker, calls))


class _Tracker:
    """Numbers each channel of the images that are moved, and runs the moves on those numbers."""

    def __init__(self, editor: Editor) -> None:
        # By number: an image, and a channel of it.
        self.origins: list[tuple[Operand, int]] = []
        # By result. They have its shape, without the axes of the image's plane.
        self.numbers: dict[Any, torch.Tensor] = {}
        self._planes: dict[Any, tuple[int, ...]] = {}
        self._sources: dict[Operand, torch.Tensor] = {}
        self._editor, self.calls = editor, dict[Call, None]()
        for call in editor.calls(CAT, SLICE, VIEW, PERMUTE):
            try:
                self._follow(call)
            except Refusal:
                continue
            self.calls[call] = None

    def groups(self) -> list[list[Call]]:
        """The moves that feed one another, in order. One is freed only if all its readers are."""
        leaders: dict[Call, Call] = {}
        for first in self.calls:
            pending = [first]
            while pending:
                if (call := pending.pop()) in self.calls and call not in leaders:
                    leaders[call] = first
                    pending += filter(None, map(self._editor.maker, call.reads()))
                    pending += self._editor.readers(call.results[0])
        groups = defaultdict(list)
        for call in self.calls:
            groups[leaders[call]].append(call)
        return list(groups.values())

    def is_image(self, x: Tensor) -> bool:
        return x.shape == (1, self.numbers[x].numel(), *self._planes[x])

    def _follow(self, call: Call) -> None:
        operands, result = call.args.get("parts") or [call.args["x"]], call.tensor_results[0]
        require(all(x in self.numbers or (x.rank == 4 and x.shape[0] == 1) for x in operands), "no image")
        planes = {self._planes.get(x) or x.bounds[2:] for x in operands}
        require(len(planes) == 1 and math.prod(plane := planes.pop()) > 1, "the images differ")
        numbers = [self.numbers[x] if x in self.numbers else self._numbered(x) for x in operands]
        rank = numbers[0].dim()
        if call.name == VIEW:
            ends = (at for at in range(result.rank) if math.prod(result.bounds[at:]) == math.prod(plane))
            require((lead := max(ends, default=None)) is not None, "it mixes channels with pixels")
            moved = numbers[0].reshape(result.bounds[:lead])
        elif call.name == PERMUTE:
            require(call.args["axes"][rank:] == list(range(rank, result.rank)), "it moves pixels")
            moved = numbers[0].permute(call.args["axes"][:rank])
        else:
            require(
                call.args["axis"] < rank and len({each.dim() for each in numbers}) == 1, "it moves pixels"
            )
            given = {"parts": numbers} if call.name == CAT else {"x": numbers[0]}
            moved = KERNELS[call.name].reference(**call.args | given)
        self.numbers[result], self._planes[result] = moved, plane

    def _numbered(self, x: Operand) -> torch.Tensor:
        if x not in self._sources:
            self._sources[x] = len(self.origins) + torch.arange(x.bounds[1]).view(1, -1)
            self.origins += [(x, channel) for channel in range(x.bounds[1])]
        return self._sources[x]


def _regroup(tracker: _Tracker, calls: list[Call], draft: Draft) -> Replacements:
    """Each image that is read becomes slices of the first images, side by side in their own order."""
    editor, replacements = draft.editor, dict[Tensor, Operand]()
    for call in calls:
        old = call.tensor_results[0]
        readers = [reader for reader in editor.readers(old) if reader not in tracker.calls]
        if not (readers or editor.is_output(old)) or not tracker.is_image(old):
            continue
        numbers, places = tracker.numbers[old].flatten().sort(stable=True)
        draft.works_for(call)
        parts = []
        channels = enumerate(tracker.origins[number] for number in numbers.tolist())
        for (source, _), stretch in groupby(channels, lambda each: (each[1][0], each[1][1] - each[0])):
            taken = [channel for _, (_, channel) in stretch]
            parts.append(take(draft, editor.current(source, replacements), 1, taken[0], taken[-1] + 1))
        new = draft.call(CAT, parts, 1) if len(parts) > 1 else parts[0]
        if (order := places.tolist()) == sorted(order):
            replacements[old] = new
        else:
            replacements |= _absorbed(draft, old, new, order, readers)
    return replacements


def _absorbed(draft: Draft, old: Tensor, new: Operand, order: list[int], readers: list[Call]) -> Replacements:
    """Channel `i` of `new` is channel `order[i]` of `old`. Gives the layers' results, or none."""
    editor, replacements = draft.editor, dict[Tensor, Operand]()
    shuffled: dict[Any, Operand] = {old: new}
    pending = list(readers)
    while ready := next((call for call in pending if _can_follow(call, shuffled)), None):
        pending = [call for call in pending if call is not ready]
        result = ready.tensor_results[0]
        try:
            changes = _with_order(draft, ready, shuffled, order)
        except Refusal:
            return {}
        if is_dense(ready):
            replacements[result] = draft.like(ready, **changes)
        elif len(shuffled) <= _MOST_STEPS:
            shuffled[result] = draft.like(ready, **changes)
            pending += editor.readers(result)
        else:
            return {}
    return {} if pending or any(map(editor.is_output, shuffled)) else replacements


def _can_follow(call: Call, shuffled: dict[Any, Operand]) -> bool:
    others = (x for x in call.reads() if isinstance(x, Tensor) and x not in shuffled)
    return is_plain(call) and all(x.size(-3) == 1 for x in others)


def _with_order(draft: Draft, call: Call, shuffled: dict[Any, Operand], order: list[int]) -> dict[str, Any]:
    """The arguments with which a call takes channels in another order."""
    args = call.args
    changes: dict[str, Any] = {
        name: shuffled[x] for name, x in args.items() if isinstance(x, Tensor) and x in shuffled
    }
    if is_dense(call):
        require(channel_axis(call) == 1, "it mixes pixels")
        return changes | {"weight": picked(draft.editor.own_weight(call), 1, order)}
    if is_by_channel(call):
        weights = {"weight": draft.editor.own_weight(call), "bias": args["bias"]}
        return changes | {name: each and picked(each, 0, order) for name, each in weights.items()}
    require(call.tensor_results[0].rank == 4, "it is no image")
    if KERNELS[call.name].is_pointwise:
        constants = {name: with_rank(draft, x, 4) for name, x in args.items() if isinstance(x, Weight)}
        varying = {name: x for name, x in constants.items() if isinstance(x, Weight) and x.shape[1] > 1}
        return changes | {name: picked(x, 1, order) for name, x in varying.items()}
    is_over_pixels = "keepdim" in args and all(axis % 4 > 1 for axis in args.get("axes", [0]))
    require(
        call.name in _POOLS or is_over_pixels or (call.name == PAD and len(args["amounts"]) <= 4),
        "it mixes channels",
    )
    return changes
