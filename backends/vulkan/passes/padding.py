"""Follows which textures may hold an infinity or a NaN in the lanes that pad their last texel."""

from ptekit.backends.vulkan.ir import Call, State, Tensor
from ptekit.backends.vulkan.ir.storage import is_padded
from ptekit.backends.vulkan.kernels import KERNELS, Padding


class PaddingTracker:
    """`rsqrt` of three channels leaves infinity in the fourth lane, and a convolution then spreads NaN."""

    def __init__(self) -> None:
        self._suspect: set[Tensor] = set()

    def endangered(self, call: Call) -> str | None:
        """The parameter whose padding the call multiplies, if that may not be finite."""
        name = KERNELS[call.name].reads_padding_of
        return name if name and call.args[name] in self._suspect else None

    def record(self, call: Call) -> None:
        padding = KERNELS[call.name].padding
        inherits = padding is Padding.AS_FINITE_AS_INPUTS and not self._suspect.isdisjoint(call.reads())
        self._suspect.update(
            result
            for result in call.tensor_results
            # The run before may have left anything in state.
            if (inherits or padding is Padding.ANYTHING or isinstance(result, State)) and is_padded(result)
        )
