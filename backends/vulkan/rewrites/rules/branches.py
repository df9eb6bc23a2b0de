"""Merges layers that read the same tensor, and splits a layer that reads a concatenation."""

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION
from ptekit.backends.vulkan.ops.arithmetic import add
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import (
    CLAMP,
    LAYERS,
    are_siblings,
    args_without_clamp,
    channel_axis,
    concatenate_outputs,
    is_dense,
    select_from_weight,
)
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require


@register(Stage.MERGE_BRANCHES, order=10)
class MergeConcatenatedLayers(Rule):
    """Replaces `cat(a(x), b(x))` with one layer that has the outputs of both."""

    root_kernels = (CAT,)
    supports = Support.QUANTIZED_WEIGHTS

    def pattern(self) -> None:
        self.layers = [self.graph.sole_producer(part, *LAYERS) for part in self.root.args["parts"]]

    def check(self) -> None:
        require(are_siblings(self.layers), "the layers differ in more than their outputs")
        require(self.root.args["axis"] == channel_axis(self.layers[0]), "it joins another axis")

    def rewrite(self, draft: Draft) -> Replacements:
        draft.attribute_to(*self.layers)
        return {self.root.result: draft.like(self.layers[0], **concatenate_outputs(self.layers))}


@register(Stage.MERGE_BRANCHES, order=10)
class MergeSummedLayers(Rule):
    """Replaces `a(x) + b(x)` with one layer whose weight is the sum of both.

    The smaller window must lie in the middle of the larger one, as a 1x1 does in a padded 3x3.
    """

    root_kernels = ("aten.add.Tensor",)

    def pattern(self) -> None:
        terms = (self.root.args["left"], self.root.args["right"])
        self.layers = [self.graph.sole_producer(term, LINEAR, CONVOLUTION) for term in terms]
        self.small, self.large = sorted(self.layers, key=lambda layer: layer.args["weight"].shape)

    def check(self) -> None:
        small = self.small.args
        large = self.large.args
        require(self.root.args["alpha"] == 1, "one term is scaled")
        require(self.small.name == self.large.name, "the layers are of different kinds")
        shared = (name for name in large if name not in ("weight", "bias", "padding"))
        require(all(small[name] == large[name] for name in shared), "the inputs or the settings differ")
        require(small["weight"].shape[:2] == large["weight"].shape[:2], "the channels differ")

        paddings = zip(small.get("padding", ()), large.get("padding", ()), strict=True)
        self.margins = [wide - narrow for narrow, wide in paddings]
        window = zip(small["weight"].shape[2:], self.margins, strict=True)
        padded_window = tuple(size + 2 * margin for size, margin in window)
        require(padded_window == large["weight"].shape[2:], "the windows are not centred")
        require(min(self.margins, default=0) >= 0, "the smaller window has more padding")
        require(not any(self.margins) or large["dilation"] == [1, 1], "dilated windows are not centred")

    def rewrite(self, draft: Draft) -> Replacements:
        amounts = [amount for margin in reversed(self.margins) for amount in (margin, margin)]
        weight = Weight.derive(
            lambda large, small: large + F.pad(small, amounts),
            self.large.args["weight"],
            self.small.args["weight"],
        )
        first, second = (layer.args["bias"] for layer in self.layers)
        bias = Weight.derive(torch.add, first, second) if first and second else first or second
        return {self.root.result: draft.like(self.large, weight=weight, bias=bias)}


@register(Stage.MERGE_BRANCHES, order=10)
class FuseClampIntoConvolution(Rule):
    """Fuses a clamp into a merged convolution. `fuse_conv_with_clamp` has fused the others earlier."""

    root_kernels = (CLAMP,)
    supports = Support.QUANTIZED_WEIGHTS

    def pattern(self) -> None:
        self.convolution = self.graph.sole_producer(self.root.args["x"], CONVOLUTION)

    def rewrite(self, draft: Draft) -> Replacements:
        low = float(self.root.args["low"])
        high = float(self.root.args["high"])
        return {self.root.result: draft.call(CLAMPED_CONVOLUTION, *self.convolution.args.values(), low, high)}


@register(Stage.MERGE_BRANCHES, order=10)
class SplitLayerOverConcatenation(Rule):
    """Replaces `layer(cat(x, y))` with `a(x) + b(y)`, which is cheaper if the layer has few outputs."""

    root_kernels = LAYERS
    supports = Support.QUANTIZED_WEIGHTS

    def pattern(self) -> None:
        self.cat = self.graph.sole_producer(self.root.args["x"], CAT)

    def check(self) -> None:
        require(is_dense(self.root), "its inputs are in groups")
        require(self.cat.args["axis"] == channel_axis(self.root), "it joins another axis")

    def rewrite(self, draft: Draft) -> Replacements:
        layer = self.root
        kernel = LINEAR if layer.name == LINEAR else CONVOLUTION
        total: Operand | None = None
        start = 0
        for part in self.cat.args["parts"]:
            stop = start + part.shape[channel_axis(layer)]
            args = args_without_clamp(layer) | {
                "x": part,
                "weight": select_from_weight(layer.args["weight"], 1, range(start, stop)),
                "bias": None if total else layer.args["bias"],
            }
            term = draft.call(kernel, *args.values())
            total = add(draft, total, term) if total else term
            start = stop
        assert total is not None
        if layer.name == CLAMPED_CONVOLUTION:
            total = draft.call(CLAMP, total, layer.args["low"], layer.args["high"])
        return {layer.result: total}
