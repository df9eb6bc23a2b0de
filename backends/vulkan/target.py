"""What a program may ask of the devices that it is to run on."""

import math
from dataclasses import dataclass
from enum import Enum

import torch

from ptekit.backends.vulkan.ir import Layout, Shaped
from ptekit.backends.vulkan.ir.storage import Extents, texture_extents

_WORK_GROUP_SIZE = 64


class Feature(Enum):
    """What Vulkan leaves optional."""

    FLOAT16 = "16-bit floats"
    BYTE_STORAGE = "8-bit storage"


@dataclass(frozen=True)
class Target:
    texture_extents: Extents = (16384, 16384, 2048)
    # Of the 2D texture into which a convolution's weight is rearranged.
    weight_texture_extent: int = 16384
    # Along one axis of a dispatch. Vulkan promises this many.
    work_groups: int = 65_535
    texture_rank: int = 4
    buffer_rank: int = 8
    features: frozenset[Feature] = frozenset(Feature)
    # Starting a shader costs about as much as copying this many elements.
    dispatch_cost: int = 4096
    # Used wherever a kernel allows one of them.
    preferred_layouts: frozenset[Layout] = frozenset(Layout)

    @property
    def buffer_elements(self) -> int:
        """Shaders give a buffer's elements one row of work groups."""
        return _WORK_GROUP_SIZE * self.work_groups

    def holds(self, tensor: Shaped, layout: Layout) -> bool:
        if not _features_to_store(tensor.dtype, layout) <= self.features:
            return False
        if layout is Layout.BUFFER:
            return tensor.rank <= self.buffer_rank and math.prod(tensor.bounds) <= self.buffer_elements
        extents = zip(texture_extents(tensor, layout), self.texture_extents, strict=True)
        return tensor.rank <= self.texture_rank and all(size <= limit for size, limit in extents)

    def __and__(self, other: "Target") -> "Target":
        """What both devices can do."""
        width, height, depth = map(min, self.texture_extents, other.texture_extents)
        return Target(
            texture_extents=(width, height, depth),
            weight_texture_extent=min(self.weight_texture_extent, other.weight_texture_extent),
            work_groups=min(self.work_groups, other.work_groups),
            texture_rank=min(self.texture_rank, other.texture_rank),
            buffer_rank=min(self.buffer_rank, other.buffer_rank),
            features=self.features & other.features,
            dispatch_cost=max(self.dispatch_cost, other.dispatch_cost),
            preferred_layouts=self.preferred_layouts & other.preferred_layouts or frozenset(Layout),
        )


def _features_to_store(dtype: torch.dtype, layout: Layout) -> set[Feature]:
    if dtype == torch.float16:
        return {Feature.FLOAT16}
    return {Feature.BYTE_STORAGE} if dtype.itemsize == 1 and layout is Layout.BUFFER else set()
