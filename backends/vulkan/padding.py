"""Follows which textures may hold an infinity or a NaN in the lanes that pad their last texel."""

from ptekit.backends.vulkan.graph import Call, Layout, Tensor
from ptekit.backends.vulkan.kernels import KERNELS, Padding


class PaddingTracker:
    """`rsqrt` of three channels leaves infinity in the fourth lane, and a convolution then spreads NaN."""

    def __init__(self) -> None:
        self._suspect: set[Tensor] = set()

    def endangers(self, call: Call) -> bool:
        """Whether the call multiplies the padding of its first argument, which may not be finite."""
        return KERNELS[call.name].reads_padding and call.args[0] in self._suspect

    def record(self, call: Call) -> None:
        padding = KERNELS[call.name].padding
        inherits = padding is Padding.AS_FINITE_AS_INPUTS and not self._suspect.isdisjoint(call.reads())
        if inherits or padding is Padding.ANYTHING:
            self._suspect.update(
                result for result in call.results if isinstance(result, Tensor) and _is_padded(result)
            )


def _is_padded(x: Tensor) -> bool:
    if x.layout in (Layout.BUFFER, None):
        return False
    size = x.size(x.layout.packed_axis)
    return not isinstance(size, int) or size % 4 != 0
