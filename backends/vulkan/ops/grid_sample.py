"""`grid_sample`, by gathering each point's neighbours. The runtime's own pads with the border alone."""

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
# As PyTorch numbers them.
_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1


@lowers(aten.grid_sampler_2d.default, given=[_FIXED_IMAGE, _PLAIN_MODES, MISPLACES_NANS])
def grid_sample(
    graph: Builder, x: Operand, grid: Operand, mode: int, padding: int, align_corners: bool, *, shape: Shape
) -> Operand:
    batch, channels, height, width = x.shape
    _FIXED_IMAGE.require(isinstance(area := height * width, int) and area <= 2**24)
    _PLAIN_MODES.require(mode in (_BILINEAR, _NEAREST) and padding in (_ZEROS, _BORDER))
    graph.may_misplace_nans()
    graph.keep_in_float32("it counts places")
    count, pixels = product(shape[2:]), view(graph, x, (batch, channels, area))

    def neighbours(component: int, size: int) -> list[tuple[Formula, Formula]]:
        """Along one axis: each one's place, and its share."""
        unit = (
            Formula(graph, view(graph, take(graph, grid, 3, component, component + 1), (batch, 1, count)))
            + 1.0
        )
        at = unit * 0.5 * float(size - 1) if align_corners else (unit * float(size) - 1.0) * 0.5
        at = at.clamp(0.0, size - 1.0) if padding == _BORDER else at.clamp(-2.0, size + 1.0)
        if mode == _NEAREST:
            places = [
                (Formula(graph, round_to_even(graph, at.value, dtype=torch.float32)), Formula.of(graph, 1.0))
            ]
        else:
            places = [(below := at.floor(), 1.0 - (at - below)), (below + 1.0, at - below)]
        inside = [(place.clamp(0.0, size - 1.0), place, share) for place, share in places]
        return [(near, (1.0 - abs(near - place)).clamp(low=0.0) * share) for near, place, share in inside]

    columns, rows = neighbours(0, x.bounds[3]), neighbours(1, x.bounds[2])
    terms = []
    for row, row_share in rows:
        for column, column_share in columns:
            places = broadcast(
                graph, (row * float(x.bounds[3]) + column).to(torch.int32).value, (batch, channels, count)
            )
            terms.append(row_share * column_share * gather(graph, pixels, 2, places))
    return view(graph, sum(terms[1:], terms[0]).value, shape)
