"""`grid_sample`, by gathering each point's neighbours. The runtime's own kernel has only border padding."""

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops.builder import MISPLACES_NANS, Builder
from ptekit.backends.vulkan.ops.formula import Formula
from ptekit.backends.vulkan.ops.indexing import gather
from ptekit.backends.vulkan.ops.logic import round_to_even
from ptekit.backends.vulkan.ops.movement import broadcast, take, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Shape, product
from ptekit.exir_ext.verdict import Condition

_FIXED_IMAGE = Condition("its image must have a fixed size, of up to 2**24 pixels")
_PLAIN_MODES = Condition("bicubic sampling and reflection have no rule of their own")
# PyTorch's numbers for the interpolation modes and the padding modes.
_BILINEAR = 0
_NEAREST = 1
_ZEROS = 0
_BORDER = 1


@lowers(aten.grid_sampler_2d.default, given=[_FIXED_IMAGE, _PLAIN_MODES, MISPLACES_NANS])
def grid_sample(
    builder: Builder, x: Operand, grid: Operand, mode: int, padding: int, align_corners: bool, *, shape: Shape
) -> Operand:
    batch, channels, height, width = x.shape
    area = height * width
    _FIXED_IMAGE.require(isinstance(area, int) and area <= 2**24)
    _PLAIN_MODES.require(mode in (_BILINEAR, _NEAREST) and padding in (_ZEROS, _BORDER))
    builder.may_misplace_nans()
    builder.keep_in_float32("it computes indices in floats")
    count = product(shape[2:])
    pixels = view(builder, x, (batch, channels, area))

    def neighbours(component: int, size: int) -> list[tuple[Formula, Formula]]:
        """Returns the index and the weight of each point's neighbours along one axis."""
        normalized = view(builder, take(builder, grid, 3, component, component + 1), (batch, 1, count))
        shifted = Formula(builder, normalized) + 1.0
        point = shifted * 0.5 * float(size - 1) if align_corners else (shifted * float(size) - 1.0) * 0.5
        point = point.clamp(0.0, size - 1.0) if padding == _BORDER else point.clamp(-2.0, size + 1.0)
        if mode == _NEAREST:
            nearest = Formula(builder, round_to_even(builder, point.value, dtype=torch.float32))
            taps = [(nearest, Formula.of(builder, 1.0))]
        else:
            below = point.floor()
            fraction = point - below
            taps = [(below, 1.0 - fraction), (below + 1.0, fraction)]
        # A neighbour outside the image is clamped into it, and gets a weight of 0.
        clamped = [index.clamp(0.0, size - 1.0) for index, _ in taps]
        return [
            (inside, (1.0 - abs(inside - index)).clamp(low=0.0) * weight)
            for inside, (index, weight) in zip(clamped, taps, strict=True)
        ]

    columns = neighbours(0, x.bounds[3])
    rows = neighbours(1, x.bounds[2])
    terms = []
    for row, row_weight in rows:
        for column, column_weight in columns:
            flat = (row * float(x.bounds[3]) + column).to(torch.int32)
            indices = broadcast(builder, flat.value, (batch, channels, count))
            terms.append(row_weight * column_weight * gather(builder, pixels, 2, indices))
    return view(builder, sum(terms[1:], terms[0]).value, shape)
