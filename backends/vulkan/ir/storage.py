"""How much memory a tensor takes in each layout."""

import math

from ptekit.backends.vulkan.ir.values import Layout, Shaped, Tensor

Extents = tuple[int, int, int]
TEXTURES = (Layout.WIDTH, Layout.CHANNELS)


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
    """Returns how many elements the tensor occupies, counting the padding of its texels."""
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
