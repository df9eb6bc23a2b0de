"""How much room a tensor takes in each layout."""

import math

from ptekit.backends.vulkan.ir.values import Layout, Shaped, Tensor

Extents = tuple[int, int, int]
TEXTURES = (Layout.WIDTH, Layout.CHANNELS)


def texture_extents(tensor: Shaped, layout: Layout) -> Extents:
    return packed_extents(tensor, layout.packed_axis)


def packed_extents(tensor: Shaped, packed_axis: int) -> Extents:
    sizes = [1, 1, 1, 1, *tensor.bounds][-4:]
    sizes[packed_axis] = -(-sizes[packed_axis] // 4)
    batch, channels, height, width = sizes
    return width, height, channels * batch


def stored_elements(tensor: Shaped, layout: Layout) -> int:
    """Its texels' padding included."""
    if layout is Layout.BUFFER:
        return math.prod(tensor.bounds)
    return 4 * math.prod(texture_extents(tensor, layout))


def footprint(tensor: Tensor) -> int:
    """In bytes."""
    return stored_elements(tensor, tensor.layout or Layout.BUFFER) * tensor.dtype.itemsize


def is_padded(tensor: Tensor) -> bool:
    """Whether its last texel may have lanes that hold no element."""
    if tensor.layout is None or tensor.layout is Layout.BUFFER:
        return False
    size = tensor.size(tensor.layout.packed_axis)
    return not isinstance(size, int) or size % 4 != 0
