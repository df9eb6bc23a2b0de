"""Moves tensors into and out of int8.

Rules pass each other floats, so an int8 result is always dequantized. A rule that wants int8 looks behind
that conversion, which is dropped if nothing else reads it.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Tensor
from ptekit.backends.vulkan.kernels import KERNELS, int8
from ptekit.backends.vulkan.kernels.movement import VIEW
from ptekit.backends.vulkan.ops.arithmetic import unary
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.int8_batches import images_behind, join_images
from ptekit.backends.vulkan.ops.movement import view
from ptekit.exir_ext.encodings.grid import grid_of as parameters_of
from ptekit.exir_ext.graph.sizes import Shape
from ptekit.exir_ext.verdict import require


@dataclass(frozen=True)
class Grid:
    """The values of an int8 activation: the multiples of `scale` from `lowest` to `highest` times it."""

    scale: float
    lowest: int
    highest: int

    @property
    def zero(self) -> int:
        """Returns the zero point with which a shader saturates at the grid's highest value."""
        return 127 - self.highest

    @property
    def is_full(self) -> bool:
        """Says whether a shader saturates at the grid's lowest value too."""
        return self.highest - self.lowest == 255

    @property
    def needs_relu(self) -> bool:
        return self.lowest == 0 and not self.is_full


def grid_of(node: Node) -> Grid | None:
    """Returns the grid to which a node rounds, if it is a rounding and int8 can hold its values."""
    grid = parameters_of(node)
    return Grid(grid.scale, grid.low - grid.zero, grid.high - grid.zero) if grid else None


def call_whole(builder: Builder, name: str, *args: Any) -> Tensor:
    """Calls an int8 kernel. None can be split, so it refuses a call that does not fit the target."""
    kernel = KERNELS[name]
    named = kernel.bind(*args)
    results = [Tensor(shape, dtype=kernel.result_dtypes(named)[0]) for shape in kernel.infer(named)]
    require(kernel.fits(named, results, builder.target), "it is too large for the target")
    return builder.call(name, *args)


def dequantize(builder: Builder, x: Tensor, grid: Grid) -> Tensor:
    return call_whole(builder, int8.DEQUANTIZE, x, grid.scale, grid.zero, *int8.DEQUANTIZE_SETTINGS.values())


def quantize(builder: Builder, x: Operand, grid: Grid, shape: Shape) -> Tensor:
    """Returns floats as an int8 tensor of this shape. It is the one that they came from, if there is one."""
    if held := int8_behind(builder, x, grid):
        if held.shape == shape:
            return held
        # Only floats can be reshaped, and those from before the rounding are at hand already.
        x = (builder.producer_args(held, int8.QUANTIZE) or {"x": x})["x"]
    x = view(builder, x, shape)
    return call_whole(builder, int8.QUANTIZE, x, grid.scale, grid.zero, *int8.QUANTIZE_SETTINGS.values())


def int8_behind(builder: Builder, x: Operand, grid: Grid) -> Tensor | None:
    """Returns the int8 tensor with this grid that was dequantized, and perhaps reshaped, to give `x`."""
    viewed = builder.producer_args(x, VIEW)
    source = builder.producer_args(viewed["x"] if viewed else x, int8.DEQUANTIZE)
    is_alike = source and (source["scale"], source["zero"]) == (grid.scale, grid.zero)
    return source["x"] if source and is_alike and source["x"].dtype.is_signed else None


def round_in_int8(builder: Builder, x: Operand, grid: Grid) -> Operand:
    """Rounds floats to a grid, by way of an int8 tensor."""
    if images := images_behind(builder, x):
        return join_images(builder, [round_in_int8(builder, image, grid) for image in images])
    held = int8_behind(builder, x, grid)
    if held and (grid.is_full or (grid.needs_relu and _is_rectified(builder, held))):
        return x
    source = builder.producer_args(x, int8.DEQUANTIZE)
    if source and source["x"].dtype.is_signed and grid.lowest == 0:
        return dequantize(builder, rectify(builder, source["x"], source["scale"], source["zero"], grid), grid)
    if not (grid.is_full or grid.needs_relu):
        x = unary(builder, "aten.clamp.default", x, grid.lowest * grid.scale, grid.highest * grid.scale)
    integers = quantize(builder, x, grid, x.shape)
    if grid.needs_relu:
        integers = rectify(builder, integers, grid.scale, grid.zero, grid)
    return dequantize(builder, integers, grid)


def rectify(builder: Builder, x: Tensor, scale: float, zero: int, grid: Grid) -> Tensor:
    """Applies a ReLU to an int8 tensor with this scale and zero point, and rounds the result to the grid."""
    return call_whole(builder, int8.RELU, x, scale, zero, grid.scale, grid.zero)


def _is_rectified(builder: Builder, x: Tensor) -> bool:
    """Says whether the call that wrote an int8 tensor applied a ReLU."""
    layers = filter(None, (builder.producer_args(x, name) for name in int8.LAYERS))
    return bool(builder.producer_args(x, int8.RELU)) or any(args["activation"] == "relu" for args in layers)
