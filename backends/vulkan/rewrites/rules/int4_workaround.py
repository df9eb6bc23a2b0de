"""Keeps int4 layers out of the work groups in which an Adreno 840 computes wrong results.

For several rows in float32, the runtime's int4 kernel uses work groups of 8x8 at any size. For one row, and
in float16, it has other shaders. So this rule can only run once each call has its precision.
"""

import torch

from ptekit.backends.vulkan.ir import Weight
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, dequantize_int4
from ptekit.backends.vulkan.ops.adreno import adreno_linear
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require

_NOTE = (
    "for Adreno 8xx its weight is stored in float32, since the int4 kernel is reliable only for one row "
    "or in float16; untested on the device"
)


@register(Stage.MATMUL_WORKAROUNDS, order=10)
class DequantizeInt4Layer(Rule):
    """Replaces an affected int4 layer with a float32 layer in reliable work groups."""

    root_kernels = (LINEAR_INT4,)
    # The result would be wrong otherwise, so no special case may hold this rule back.
    supports = ~Support.NOTHING
    is_cost_guided = False
    is_in_place = True
    is_required = True

    def check(self) -> None:
        x = self.root.args["x"]
        require(x.dtype == torch.float32 and x.bounds[-2] > 1, "the runtime uses a reliable shader")

    def rewrite(self, draft: Draft) -> Replacements:
        args = self.root.args
        weight = Weight.derive(dequantize_int4, args["weight"], args["scales"])
        self.graph.add_note(self.root.debug_handles, _NOTE)
        return {self.root.result: adreno_linear(draft, args["x"], weight, args["bias"])}
