"""Cuts a batch into single images, since the int8 kernels take one at a time.

Rules pass each other whole batches, so the images are always joined again. The next rule looks behind that
join, which is dropped if nothing else reads it.
"""

from collections.abc import Sequence

from ptekit.backends.vulkan.ir import Operand, Tensor
from ptekit.backends.vulkan.kernels import int8
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import take
from ptekit.exir_ext.graph.sizes import Shape

# Each image has calls of its own, and each call has its own copy of its weight on the GPU.
_MOST_IMAGES = 4


def is_small_batch(shape: Shape) -> bool:
    """Says whether a shape is that of a fixed number of images, which is above 1 and worth cutting."""
    return len(shape) == 4 and isinstance(shape[0], int) and 1 < shape[0] <= _MOST_IMAGES


def join_images(builder: Builder, images: Sequence[Operand]) -> Tensor:
    return builder.call(CAT, list(images), 0)


def images_behind(builder: Builder, x: Operand) -> list[Operand]:
    """Returns the dequantized images that were joined to give `x`, if there are such."""
    join = builder.producer_args(x, CAT)
    parts = join["parts"] if join and join["axis"] == 0 else []
    are_images = all(part.shape[0] == 1 and builder.producer_args(part, int8.DEQUANTIZE) for part in parts)
    return parts if are_images else []


def image_of(builder: Builder, index: int, x: Operand) -> Operand:
    """Returns one image of a rounded batch, for a rule that will quantize it to the batch's own grid."""
    if images := images_behind(builder, x):
        return images[index]
    # If the batch was rounded whole, the floats from before that are cheaper to cut.
    dequantized = builder.producer_args(x, int8.DEQUANTIZE)
    quantized = dequantized and builder.producer_args(dequantized["x"], int8.QUANTIZE)
    return take(builder, quantized["x"] if quantized else x, 0, index, index + 1)
