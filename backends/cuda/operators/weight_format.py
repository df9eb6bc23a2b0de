"""How a weight is stored, in the terms that `ptekit_weights` of `kernels/gemv.py` takes."""

import math
from dataclasses import dataclass

from torch import Tensor

from ptekit.exir_ext.encodings.packed import bits_of


@dataclass(frozen=True)
class WeightFormat:
    output_stride: int
    input_stride: int
    # This is 0 for a weight that is not packed.
    bits: int
    # The number of scales in a row, and of the inputs that share each. Both are 0 if there are no scales.
    groups: int
    group_size: int

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None, *, is_packed: bool) -> "WeightFormat":
        """Describes a weight whose `values` have a row for each output."""
        output_stride, input_stride = values.stride()
        bits = bits_of(values.dtype) if is_packed else 0
        groups = 0 if scales is None else scales.shape[1]
        group_size = values.shape[1] * 8 // bits // groups if groups else 0
        return cls(output_stride, input_stride, bits=bits, groups=groups, group_size=group_size)

    def constants(self) -> dict[str, int]:
        """Returns the kernel's arguments that describe the weight."""
        return {
            "OUTPUT_STRIDE": self.output_stride,
            "INPUT_STRIDE": self.input_stride,
            "BITS": self.bits,
            "GROUP": self.group_size,
            "GROUPS": self.groups,
        }

    def inputs_per_scale(self, tile_inputs: int) -> int:
        """Returns the length of the runs that share a scale, in every tile of so many inputs."""
        return math.gcd(tile_inputs, self.group_size) if self.groups > 1 else tile_inputs
