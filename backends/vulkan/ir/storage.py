"""How much memory a tensor takes in each layout."""

import math
from enum import Enum

import torch

from ptekit.backends.vulkan.ir.values import ForeignTensor, Layout, Shaped, Tensor

Extents = tuple[int, int, int]
TEXTURES = (Layout.WIDTH, Layout.CHANNELS)


class Int8Packing(Enum):
    """How a buffer holds an int8 tensor, four elements to a word. Each is the one that its kernels take."""

    IMAGE = "blocks of 4 columns and 4 channels"
    MATRIX = "blocks of 4 rows and 4 columns"
    ROW = "words of 4 columns"


_INT8_BLOCK_AXES = {Int8Packing.IMAGE: (-1, -3), Int8Packing.MATRIX: (-1, -2), Int8Packing.ROW: (-1,)}


def int8_packing(tensor: Shaped) -> Int8Packing:
    """Returns the packing of an int8 tensor. It follows from the shape, so none is ever repacked."""
    if tensor.rank == 4:
        return Int8Packing.IMAGE
    return Int8Packing.ROW if tensor.bounds[-2:-1] in ((), (1,)) else Int8Packing.MATRIX


def is_packed_int8(tensor: Shaped) -> bool:
    return tensor.dtype == torch.int8 and isinstance(tensor, Tensor) and not isinstance(tensor, ForeignTensor)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def texture_extents(tensor: Shaped, layout: Layout) -> Extents:
    return packed_extents(tensor, layout.packed_axis)


def packed_extents(tensor: Shaped, packed_axis: int) -> Extents:
    """Returns the width, height and depth, in texels, of a texture that is packed along `packed_axis`."""
    sizes = [1, 1, 1, 1, *tensor.bounds][-4:]
    sizes[packed_axis] = ceil_div(sizes[packed_axis], 4)
    batch, channels, height, width = sizes
    return width, height, channels * batch


def stored_elements(tensor: Shaped, layout: Layout) -> int:
    """Returns how many elements the tensor occupies, counting the padding of its texels or blocks."""
    if is_packed_int8(tensor):
        sizes = [1, *tensor.bounds]
        for axis in _INT8_BLOCK_AXES[int8_packing(tensor)]:
            sizes[axis] = 4 * ceil_div(sizes[axis], 4)
        return math.prod(sizes)
    if layout is Layout.BUFFER:
        return math.prod(tensor.bounds)
    return 4 * math.prod(texture_extents(tensor, layout))


def footprint(tensor: Tensor) -> int:
    """Returns the bytes that the tensor occupies. One that has no layout yet counts as a buffer."""
    return stored_elements(tensor, tensor.layout or Layout.BUFFER) * tensor.dtype.itemsize


def is_padded(tensor: Tensor) -> bool:
    """Says whether the last texel along the packed axis may have lanes that hold no element."""
    if tensor.layout is None or tensor.layout is Layout.BUFFER:
        return False
    size = tensor.size(tensor.layout.packed_axis)
    return not isinstance(size, int) or size % 4 != 0
