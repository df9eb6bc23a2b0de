"""Sends 3x3 convolutions through im2col on the GPUs where that has been timed as faster.

The runtime does so itself only from 128 output channels. docs/vulkan-targets.md has the timings' source.
"""

from ptekit.backends.vulkan.ir.storage import footprint
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.tuning.problems import problem_key
from ptekit.backends.vulkan.rewrites.tuning.variants import Im2colConvolution
from ptekit.backends.vulkan.traffic import call_cost, dispatch_cost_in_bytes
from ptekit.exir_ext.verdict import require

# No convolution with fewer input or output channels has been timed.
_FEWEST_CHANNELS = 32
# The share of a direct convolution's time that im2col saves, in the middle of the range that was timed.
_SAVING_IN_FLOAT32 = 0.37
_SAVING_IN_FLOAT16 = 0.2


@register(Stage.TARGET_VARIANTS, order=10)
class PreferIm2col(Im2colConvolution):
    """Chooses im2col where its saving outweighs what it adds: a dispatch, and a clamp that it cannot fuse."""

    def prepare(self) -> None:
        self._tuned_problems = dict(self.target.tuning.choices if self.target.tuning else ())

    def check(self) -> None:
        super().check()
        outputs, inputs, *window = self.root.args["weight"].shape
        require(window == [3, 3] and self.root.args["stride"] == [1, 1], "no such window has been timed")
        require(min(outputs, inputs) >= _FEWEST_CHANNELS, "so few channels have not been timed")
        require(problem_key(self.root, self.target) not in self._tuned_problems, "the tuning table decides")
        require(self._saving() > self._overhead(), "it would save nothing")

    def _saving(self) -> float:
        share = _SAVING_IN_FLOAT16 if self.target.prefers_float16 else _SAVING_IN_FLOAT32
        return share * call_cost(self.root, self.target)

    def _overhead(self) -> int:
        dispatch = dispatch_cost_in_bytes(self.target)
        if self.root.name != CLAMPED_CONVOLUTION:
            return dispatch
        # The result is still float32 here, even if a later pass will halve it.
        result_bytes = footprint(self.root.result) // (2 if self.target.prefers_float16 else 1)
        return 2 * dispatch + 2 * result_bytes
