"""Folds a constant scale and shift per channel, such as a batch norm, into an adjacent layer.

Into the producer: (x·w + b) * s + t = x·(w * s) + (b * s + t)
Into the user:     (x * s + t)·w + b = x·(s * w) + (t·w + b)
"""

import math
from dataclasses import dataclass

import torch

from ptekit.backends.vulkan.ir import Call, Operand, Weight
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.movement import PERMUTE, VIEW
from ptekit.backends.vulkan.kernels.window import CONVOLUTION
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import LAYERS, channel_axis, is_dense, is_depthwise_convolution
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.transforms.affine import ARITHMETIC, Affine, scale_outputs
from ptekit.exir_ext.verdict import Refusal, require

_OPERATORS = {str(op): op for op in ARITHMETIC}
# A larger shift would have to cancel against the layer's sums, and would take their precision with it.
_LARGEST_SHIFT = 8
# With a scale above this, or below its inverse, a scaled weight could leave float32's range.
_LARGEST_SCALE = 2.0**30


@dataclass(frozen=True)
class _ScaleOrShift:
    """An addition, subtraction, multiplication or division of a tensor with a constant."""

    call: Call
    x: Operand
    constant: Weight

    @classmethod
    def match(cls, call: Call) -> "_ScaleOrShift":
        x = call.args["left"]
        constant = call.args["right"]
        if isinstance(x, Weight):
            x, constant = constant, x
        require(isinstance(constant, Weight) and not isinstance(x, Weight), "it needs exactly one constant")
        require(x.bounds == call.result.bounds, "the constant broadcasts the tensor")
        return cls(call, x, constant)

    def per_channel(self, axis: int | None) -> Affine:
        """Returns the scale and shift, which may vary only along `axis`, counted from the end."""
        channels = 1 if axis is None else self.constant.size(axis)
        require(math.prod(self.constant.shape) == channels, "the constant varies along another axis")
        is_reversed = self.constant is self.call.args["left"]
        alpha = self.call.args.get("alpha", 1)
        affine = Affine.of(_OPERATORS[self.call.name], self.constant.read(), alpha, is_reversed)
        if affine is None:
            raise Refusal("it is not affine")
        return affine


@register(Stage.FOLD_INTO_PRODUCERS, order=10)
class FoldIntoProducer(Rule):
    """Folds a scale or shift into the layer before it. One view or permute may lie between the two."""

    root_kernels = tuple(_OPERATORS)
    supports = Support.DYNAMIC_SIZES | Support.STATE
    is_cost_guided = False
    is_in_place = True

    def pattern(self) -> None:
        self.step = _ScaleOrShift.match(self.root)
        producer = self.graph.sole_producer(self.step.x, LINEAR, CONVOLUTION, PERMUTE, VIEW)
        self.copy = producer if producer.name in (PERMUTE, VIEW) else None
        self.layer = producer
        if self.copy:
            require(not self.graph.is_added(self.copy), "only one step is folded through a view or permute")
            self.layer = self.graph.sole_producer(self.copy.args["x"], LINEAR, CONVOLUTION)

    def check(self) -> None:
        require(not self.graph.must_round_like_eager(self.root), "the result would be rounded differently")
        require(not self.layer.args.get("transposed"), "a transposed weight has its outputs second")
        self.affine = self.step.per_channel(self._output_channel_axis())

    def rewrite(self, draft: Draft) -> Replacements:
        weight = self.layer.args["weight"]
        bias = self.layer.args["bias"]
        if self.affine.is_scaling:
            weight = Weight.derive(scale_outputs, weight, Weight.of(self.affine.scale))
        _require_finite(weight.read().sum())
        new_bias = self.affine.bias_after(bias.read() if bias else None, channels=weight.shape[0])
        if new_bias is not None:
            _require_finite(new_bias.sum())
            bias = _replacing_bias(bias, new_bias)

        draft.attribute_to(self.layer, self.root)
        result = draft.like(self.layer, weight=weight, bias=bias)
        if self.copy:
            draft.attribute_to(self.copy)
            result = draft.like(self.copy, x=result)
        return {self.root.result: result}

    def _output_channel_axis(self) -> int | None:
        """Returns the axis, from the end, at which the layer's channels reach the root, if they have one."""
        axis = -1 if self.layer.name == LINEAR else -3
        if self.copy is None:
            return axis
        if self.copy.name == PERMUTE:
            axes = self.copy.args["axes"]
            return axes.index(len(axes) + axis) - len(axes)
        return axis if self.copy.result.shape[axis:] == self.layer.result.shape[axis:] else None


@register(Stage.FOLD_INTO_USERS, order=10)
class FoldIntoUser(Rule):
    """Folds the longest chain of scales and shifts that keeps its accuracy into the layer after it."""

    root_kernels = LAYERS

    def pattern(self) -> None:
        x = self.root.args["x"]
        axis = channel_axis(self.root) - x.rank
        chain = Affine(torch.ones(1).double(), torch.zeros(1).double())
        longest = None
        while True:
            try:
                step = _ScaleOrShift.match(self.graph.sole_producer(x, *_OPERATORS))
                earlier = step.per_channel(axis)
            except Refusal:
                break
            x = step.x
            chain = Affine(chain.scale * earlier.scale, chain.scale * earlier.shift + chain.shift)
            if self._keeps_accuracy(chain):
                longest = (x, chain)
        if longest is None:
            raise Refusal("nothing before the layer can be folded")
        self.x, self.affine = longest

    def check(self) -> None:
        require(is_dense(self.root) or is_depthwise_convolution(self.root), "its inputs are in groups")
        require(not self.graph.has_tied_weight(self.root), "a tied layer keeps its bias as well")

    def rewrite(self, draft: Draft) -> Replacements:
        weight = self.root.args["weight"]
        bias = self.root.args["bias"]
        input_axis = 1 if is_dense(self.root) else 0
        along_inputs = [-1 if axis == input_axis else 1 for axis in range(weight.rank)]
        scale = self.affine.scale.float().view(along_inputs)
        shift = self.affine.shift.float().view(along_inputs)
        if shift.any():
            offsets = (weight.read() * shift).flatten(1).sum(1, dtype=torch.float64)
            _require_finite(offsets)
            bias = _replacing_bias(bias, (offsets + (bias.read() if bias else 0)).float())
        if self.affine.is_scaling:
            weight = Weight.derive(torch.mul, weight, Weight.of(scale))
        return {self.root.result: draft.like(self.root, x=self.x, weight=weight, bias=bias)}

    def _keeps_accuracy(self, affine: Affine) -> bool:
        # A convolution pads with zeros after the shift, and a bias cannot tell the padding from the image.
        is_padded = any(self.root.args.get("padding", ()))
        largest_shift = 0 if is_padded else _LARGEST_SHIFT
        scales = affine.scale.abs()
        is_moderate = (scales < _LARGEST_SCALE) & ((scales > 1 / _LARGEST_SCALE) | (scales == 0))
        return bool(affine.shift.abs().max() <= largest_shift and is_moderate.all())


def _replacing_bias(bias: Weight | None, values: torch.Tensor) -> Weight:
    """Returns a bias with new values, under the name of the old bias if there is one."""
    return Weight.of(values, bias.name if bias else "")


def _require_finite(values: torch.Tensor) -> None:
    require(values.isfinite().all(), "an infinity would turn into NaN")
