"""Tracks which textures may hold an infinity or a NaN in the lanes that pad their last texel.

For example, `rsqrt` of three channels leaves an infinity in the fourth lane, and a convolution that
multiplies that lane by zero then spreads NaN.
"""

from ptekit.backends.vulkan.ir import Call, State, Tensor
from ptekit.backends.vulkan.ir.storage import is_padded
from ptekit.backends.vulkan.kernels import KERNELS, Padding


class PaddingTracker:
    """The tensors whose padding may not be finite, among the results of the calls recorded so far."""

    def __init__(self) -> None:
        self._non_finite: set[Tensor] = set()

    def parameter_at_risk(self, call: Call) -> str | None:
        """Returns the parameter whose padding the call multiplies, if that padding may not be finite."""
        name = KERNELS[call.name].reads_padding_of
        return name if name and call.args[name] in self._non_finite else None

    def record(self, call: Call) -> None:
        padding = KERNELS[call.name].padding
        inherits = padding is Padding.AS_FINITE_AS_INPUTS and not self._non_finite.isdisjoint(call.reads())
        writes_non_finite = inherits or padding is Padding.ANYTHING
        for result in call.tensor_results:
            # The previous run may have left anything in state.
            if (writes_non_finite or isinstance(result, State)) and is_padded(result):
                self._non_finite.add(result)
