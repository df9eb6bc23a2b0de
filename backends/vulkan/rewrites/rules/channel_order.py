"""Follows channels through concatenations, slices and shuffles, and folds their order into later weights."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import CAT, PAD, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.kernels.window import MAX_POOL
from ptekit.backends.vulkan.ops.movement import take, with_rank
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import (
    channel_axis,
    is_dense,
    is_depthwise_convolution,
    select_from_weight,
    select_outputs,
)
from ptekit.backends.vulkan.rewrites.matcher import Matcher
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import Refusal, require

_COPIES = (CAT, SLICE, VIEW, PERMUTE)
_POOLS = (MAX_POOL, "aten.avg_pool2d.default", "aten.upsample_bilinear2d.vec")
# The most calls that may lie between a shuffle and the weights that absorb it.
_MOST_STEPS = 8


@dataclass
class _ChannelRange:
    """Consecutive channels of an image."""

    image: Operand
    start: int
    stop: int


class _ChannelTracker:
    """Numbers the channels of the images that copies read, and runs the copies on those numbers."""

    def __init__(self, graph: Matcher) -> None:
        self._graph = graph
        # The copies that only move whole channels, in order.
        self.copies: dict[Call, None] = {}
        # The channel numbers in each copy's result. They have its shape, without the axes of the pixels.
        self.numbers: dict[Operand, torch.Tensor] = {}
        # The image and the channel that each number stands for.
        self._origins: list[tuple[Operand, int]] = []
        self._source_numbers: dict[Operand, torch.Tensor] = {}
        # The height and width of the images in each copy's result.
        self._planes: dict[Operand, tuple[int, ...]] = {}
        for call in graph.calls(*_COPIES):
            try:
                self._follow(call)
            except Refusal:
                continue
            self.copies[call] = None

    def groups(self) -> list[list[Call]]:
        """Returns the connected groups of copies. A copy can be removed only together with its users."""
        leaders: dict[Call, Call] = {}
        for leader in self.copies:
            stack = [leader]
            while stack:
                call = stack.pop()
                if call in self.copies and call not in leaders:
                    leaders[call] = leader
                    stack += filter(None, map(self._graph.producer, call.reads()))
                    stack += self._graph.users(call.result)
        groups = defaultdict(list)
        for call in self.copies:
            groups[leaders[call]].append(call)
        return list(groups.values())

    def is_image(self, x: Tensor) -> bool:
        return x.shape == (1, self.numbers[x].numel(), *self._planes[x])

    def ranges(self, numbers: list[int]) -> list[_ChannelRange]:
        """Returns the channels with these numbers, as the fewest ranges of the source images."""
        ranges: list[_ChannelRange] = []
        for number in numbers:
            image, channel = self._origins[number]
            if ranges and ranges[-1].image is image and ranges[-1].stop == channel:
                ranges[-1].stop += 1
            else:
                ranges.append(_ChannelRange(image, channel, channel + 1))
        return ranges

    def _follow(self, call: Call) -> None:
        operands = call.args["parts"] if call.name == CAT else [call.args["x"]]
        for x in operands:
            require(x in self.numbers or (x.rank == 4 and x.shape[0] == 1), "an operand is no single image")
        planes = {self._planes.get(x) or x.bounds[2:] for x in operands}
        require(len(planes) == 1, "the images differ in size")
        plane = planes.pop()
        pixels = math.prod(plane)
        require(pixels > 1, "the image has only one pixel")
        self.numbers[call.result] = _copy_numbers(call, list(map(self._numbers_of, operands)), pixels)
        self._planes[call.result] = plane

    def _numbers_of(self, x: Operand) -> torch.Tensor:
        if x in self.numbers:
            return self.numbers[x]
        if x not in self._source_numbers:
            channels = x.bounds[1]
            self._source_numbers[x] = len(self._origins) + torch.arange(channels).view(1, -1)
            self._origins += [(x, channel) for channel in range(channels)]
        return self._source_numbers[x]


def _copy_numbers(call: Call, numbers: list[torch.Tensor], pixels: int) -> torch.Tensor:
    """Runs a copy on the channel numbers of its operands. It refuses a copy that moves pixels."""
    result = call.result
    rank = numbers[0].dim()
    if call.name == VIEW:
        pixel_starts = [axis for axis in range(result.rank) if math.prod(result.bounds[axis:]) == pixels]
        require(pixel_starts, "it mixes channels with pixels")
        return numbers[0].reshape(result.bounds[: pixel_starts[-1]])
    if call.name == PERMUTE:
        require(call.args["axes"][rank:] == list(range(rank, result.rank)), "it moves pixels")
        return numbers[0].permute(call.args["axes"][:rank])
    require(call.args["axis"] < rank and all(part.dim() == rank for part in numbers), "it moves pixels")
    operands = {"parts": numbers} if call.name == CAT else {"x": numbers[0]}
    return KERNELS[call.name].reference(**call.args | operands)


@register(Stage.FOLD_CHANNEL_ORDER, order=10)
class FoldChannelOrder(Rule):
    """Replaces each image that a group of copies produces with slices of the source images, in their order.

    If that changes the order of the image's channels, the weights of the next layers are reordered to match.
    """

    root_kernels = _COPIES
    supports = Support.QUANTIZED_WEIGHTS

    def prepare(self) -> None:
        self._tracker = _ChannelTracker(self.graph)
        self._untried_groups = {call: group for group in self._tracker.groups() for call in group}

    def pattern(self) -> None:
        self.group = self._untried_groups.get(self.root, [])
        for call in self.group:
            del self._untried_groups[call]

    def check(self) -> None:
        require(len(self.group) > 1, "there are no copies to combine")

    def rewrite(self, draft: Draft) -> Replacements:
        replacements: dict[Tensor, Operand] = {}
        for call in self.group:
            old = call.result
            users = [user for user in self.graph.users(old) if user not in self._tracker.copies]
            leaves_group = users or self.graph.is_output(old)
            if not leaves_group or not self._tracker.is_image(old):
                continue
            numbers, positions = self._tracker.numbers[old].flatten().sort(stable=True)
            draft.attribute_to(call)
            parts = [
                take(draft, self.graph.latest(channels.image, replacements), 1, channels.start, channels.stop)
                for channels in self._tracker.ranges(numbers.tolist())
            ]
            new = draft.call(CAT, parts, 1) if len(parts) > 1 else parts[0]
            order = positions.tolist()
            if order == sorted(order):
                replacements[old] = new
            else:
                with suppress(Refusal):
                    replacements |= self._absorb_order(draft, {old: new}, order, users)
        return replacements

    def _absorb_order(
        self, draft: Draft, reordered: dict[Operand, Operand], order: list[int], users: list[Call]
    ) -> Replacements:
        """Carries a new channel order through the users up to dense layers, and replaces their results.

        `reordered` maps old images to new ones. Channel `i` of a new image is channel `order[i]` of the old.
        """
        replacements: dict[Tensor, Operand] = {}
        waiting = list(users)
        while call := next((call for call in waiting if self._is_ready(call, reordered)), None):
            waiting = [other for other in waiting if other is not call]
            changes = self._reordered_args(draft, call, reordered, order)
            draft.attribute_to(call)
            if is_dense(call):
                replacements[call.result] = draft.like(call, **changes)
            else:
                require(len(reordered) <= _MOST_STEPS, "the next weights are too far away")
                reordered[call.result] = draft.like(call, **changes)
                waiting += self.graph.users(call.result)
        require(not waiting, "a user needs the old order")
        require(not any(map(self.graph.is_output, reordered)), "an output needs the old order")
        return replacements

    def _is_ready(self, call: Call, reordered: dict[Operand, Operand]) -> bool:
        """Says whether each tensor that the call reads has been reordered, or has only one channel."""
        others = (x for x in call.reads() if isinstance(x, Tensor) and x not in reordered)
        return self.graph.can_rewrite(call) and all(x.size(-3) == 1 for x in others)

    def _reordered_args(
        self, draft: Draft, call: Call, reordered: dict[Operand, Operand], order: list[int]
    ) -> dict[str, Any]:
        """Returns the arguments that change if the call gets its channels in the new order."""
        changes: dict[str, Any] = {
            name: reordered[arg]
            for name, arg in call.args.items()
            if isinstance(arg, Tensor) and arg in reordered
        }
        # The driver would reject the whole group for one tied weight, and this gives up only one image.
        require(not self.graph.has_tied_weight(call), "a tied weight cannot be reordered")
        if is_dense(call):
            require(channel_axis(call) == 1, "it mixes pixels")
            return changes | {"weight": select_from_weight(call.args["weight"], 1, order)}
        if is_depthwise_convolution(call):
            return changes | select_outputs(call, order)
        require(call.result.rank == 4, "the result is no image")
        if not KERNELS[call.name].is_pointwise:
            require(_treats_channels_separately(call), "it mixes channels")
            return changes
        for name, arg in call.args.items():
            constant = with_rank(draft, arg, 4) if isinstance(arg, Weight) else None
            if isinstance(constant, Weight) and constant.shape[1] > 1:
                changes[name] = select_from_weight(constant, 1, order)
        return changes


def _treats_channels_separately(call: Call) -> bool:
    """Says whether the call pools, pads or reduces an image along its height and width only."""
    if call.name == PAD:
        return len(call.args["amounts"]) <= 4
    if "keepdim" in call.args and "axes" in call.args:
        return all(axis % 4 > 1 for axis in call.args["axes"])
    return call.name in _POOLS
