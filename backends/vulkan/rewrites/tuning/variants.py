"""Other ways to compute a convolution, a matmul or attention. Each ends in the layout of the default."""

import math
from itertools import pairwise
from typing import ClassVar

from ptekit.backends.vulkan.ir import Call, Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import buffer_for_sums
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, COPY, VIEW
from ptekit.backends.vulkan.kernels.window import (
    CLAMPED_CONVOLUTION,
    CONVOLUTION,
    IM2COL_CONVOLUTION,
    IM2COL_MIN_OUTPUTS,
    is_plain,
)
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.attention import batched_matmul
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.reduction import softmax
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.layers import (
    CLAMP,
    MATMULS,
    args_without_clamp,
    is_dense,
    select_outputs,
)
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.verdict import require

_CONVOLUTIONS = (CONVOLUTION, CLAMPED_CONVOLUTION)
_CHANNELS_PER_TEXEL = 4
# The arguments after the bias, for a convolution that treats each pixel on its own.
_POINTWISE_SETTINGS = {
    "stride": [1, 1],
    "padding": [0, 0],
    "dilation": [1, 1],
    "transposed": False,
    "output_padding": [0, 0],
    "groups": 1,
}


class Variant(Rule):
    """A rule that replaces one call, and that runs only where a tuning table chooses it."""

    # The name that tuning tables store. `options.FORM_NAMES` lists all of them.
    name: ClassVar[str]
    supports = Support.QUANTIZED_WEIGHTS
    is_cost_guided = False

    def pattern(self) -> None:
        require(
            Quirk.UNSTEADY_PRODUCTS not in self.target.quirks, "only the default is reliable on the target"
        )

    def rewrite(self, draft: Draft) -> Replacements:
        draft.attribute_to(self.root)
        return {self.root.result: self.build(draft)}

    def build(self, draft: Draft) -> Operand:
        """Builds the calls that compute the root's result, and returns that result."""
        raise NotImplementedError


class Im2colConvolution(Variant):
    """Uses the runtime's fastest matmul, which the runtime keeps for larger windows with many outputs."""

    name = "im2col"
    root_kernels = _CONVOLUTIONS

    def check(self) -> None:
        require(not _runtime_uses_im2col(self.root), "the runtime chooses it already")
        if self.target.prefers_float16 and Quirk.ALWAYS_IM2COL in self.target.quirks:
            require(is_plain(**self.root.args), "a Mali would sum in float16")

    def build(self, draft: Draft) -> Operand:
        result = draft.call(IM2COL_CONVOLUTION, *args_without_clamp(self.root).values())
        return _with_clamp_of(self.root, draft, result)


class DirectConvolution(Variant):
    """Computes the outputs in parts of whole texels, each too small for the runtime to choose im2col."""

    name = "direct"
    root_kernels = _CONVOLUTIONS

    def check(self) -> None:
        require(_runtime_uses_im2col(self.root), "the runtime chooses it already")

    def build(self, draft: Draft) -> Operand:
        outputs = self.root.args["weight"].shape[0]
        part_count = math.ceil(outputs / (IM2COL_MIN_OUTPUTS - _CHANNELS_PER_TEXEL))
        part_size = _CHANNELS_PER_TEXEL * math.ceil(outputs / part_count / _CHANNELS_PER_TEXEL)
        edges = [*range(0, outputs, part_size), outputs]
        parts = [
            draft.like(self.root, **select_outputs(self.root, range(start, stop)))
            for start, stop in pairwise(edges)
        ]
        return draft.call(CAT, parts, 1)


class ConvolutionAsMatmul(Variant):
    """Computes a 1x1 convolution as its weight times the matrix of channels by pixels."""

    name = "product"
    root_kernels = _CONVOLUTIONS
    # The reshaped weight has the same bytes, so the file holds it once.
    supports = Variant.supports | Support.TIED_WEIGHTS

    def check(self) -> None:
        args = self.root.args
        require(is_dense(self.root) and args["weight"].shape[2:] == (1, 1), "it is no dense 1x1 convolution")
        require(args["stride"] == [1, 1] and args["padding"] == [0, 0], "it has a stride or padding")
        require(args["weight"].dtype == args["x"].dtype, "a matmul's operands have the same dtype")

    def build(self, draft: Draft) -> Operand:
        x, weight, bias = (self.root.args[name] for name in ("x", "weight", "bias"))
        matrix = view(draft, weight, weight.shape[:2])
        pixels = view(draft, x, (x.shape[1], math.prod(x.shape[2:])))
        result: Operand = draft.call("aten.mm.default", matrix, pixels)
        if bias:
            result = add(draft, result, view(draft, bias, (weight.shape[0], 1)))
        image = view(draft, _with_clamp_of(self.root, draft, result), self.root.result.shape)
        return _pin_layout(draft, image, Layout.CHANNELS)


class LinearAsConvolution(Variant):
    """Computes a linear layer as a 1x1 convolution in which each row is a pixel."""

    name = "convolution"
    root_kernels = (LINEAR,)

    def check(self) -> None:
        _, weight, bias = self.root.args.values()
        require(not bias or bias.dtype == weight.dtype, "a convolution's bias has its weight's dtype")
        require(not self.target.prefers_float16, "a Mali would sum in float16")

    def build(self, draft: Draft) -> Operand:
        x, weight, bias = self.root.args.values()
        outputs, inputs = weight.shape
        rows = math.prod(x.shape[:-1])
        height = x.shape[-2]
        columns = transpose(draft, view(draft, x, (rows, inputs)))
        image = view(draft, columns, (1, inputs, height, rows // height))
        filters = view(draft, weight, (outputs, inputs, 1, 1))
        convolved = draft.call(IM2COL_CONVOLUTION, image, filters, bias, *_POINTWISE_SETTINGS.values())
        matrix = _pin_layout(draft, view(draft, convolved, (outputs, rows)), Layout.WIDTH)
        return view(draft, transpose(draft, matrix), self.root.result.shape)


class MatmulOnBuffers(Variant):
    """Runs the same kernel on buffers, and copies its result to a texture."""

    name = "buffers"
    root_kernels = (LINEAR, *MATMULS)

    def check(self) -> None:
        _require_float32_sums_in_buffers(self)

    def build(self, draft: Draft) -> Operand:
        return _copy_to_texture(draft, _pin_layout(draft, draft.like(self.root), Layout.BUFFER))


class AttentionAsMatmuls(Variant):
    """Computes attention as two matmuls with a softmax between them."""

    name = "products"
    root_kernels = (ATTENTION,)

    def check(self) -> None:
        require(not self.target.prefers_float16, "only the attention kernel keeps its scores in float32")

    def build(self, draft: Draft) -> Operand:
        query, key, value, bias, scale = self.root.args.values()
        scores = batched_matmul(draft, multiply(draft, query, scale), transpose(draft, key, -2, -1))
        if bias:
            scores = add(draft, scores, bias)
        else:
            scores = view(draft, scores, (math.prod(scores.bounds[:2]), *scores.shape[2:]))
        values = view(draft, value, (math.prod(value.shape[:2]), *value.shape[2:]))
        probabilities = view(draft, softmax(draft, scores, -1, None), (values.shape[0], *scores.shape[-2:]))
        return view(draft, draft.call("aten.bmm.default", probabilities, values), query.shape)


class AttentionAsMatmulsOnBuffers(AttentionAsMatmuls):
    """Computes attention as two matmuls on buffers, and copies the result to a texture."""

    name = "products on buffers"

    def check(self) -> None:
        _require_float32_sums_in_buffers(self)

    def build(self, draft: Draft) -> Operand:
        result = super().build(draft)
        for call in draft.graph.calls:
            if call.name in (*MATMULS, VIEW):
                call.layout = Layout.BUFFER
        return _copy_to_texture(draft, result)


# A problem lists its variants in this order.
VARIANTS: tuple[type[Variant], ...] = (
    Im2colConvolution,
    DirectConvolution,
    ConvolutionAsMatmul,
    LinearAsConvolution,
    MatmulOnBuffers,
    AttentionAsMatmuls,
    AttentionAsMatmulsOnBuffers,
)


def _runtime_uses_im2col(convolution: Call) -> bool:
    return is_plain(**convolution.args) and convolution.args["weight"].shape[0] >= IM2COL_MIN_OUTPUTS


def _require_float32_sums_in_buffers(variant: Variant) -> None:
    sums_in_float32 = buffer_for_sums(variant.root.result) and not variant.target.prefers_float16
    require(sums_in_float32, "a buffer would sum in float16")


def _with_clamp_of(convolution: Call, draft: Draft, x: Operand) -> Operand:
    """Applies the convolution's fused clamp to `x`, if it has one."""
    if convolution.name != CLAMPED_CONVOLUTION:
        return x
    return draft.call(CLAMP, x, convolution.args["low"], convolution.args["high"])


def _copy_to_texture(draft: Draft, x: Operand) -> Operand:
    return _pin_layout(draft, draft.call(COPY, x, None), Layout.WIDTH)


def _pin_layout(draft: Draft, x: Operand, layout: Layout) -> Operand:
    """Makes the new call that produces `x` write this layout, and returns `x`."""
    for call in draft.graph.calls:
        if x in call.results:
            call.layout = layout
    return x
