"""What a program asks of a device, and what the devices that it is to run on can give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch

from ptekit.backends.vulkan.ir import Layout, Shaped, Tensor
from ptekit.backends.vulkan.ir.storage import Extents, texture_extents
from ptekit.backends.vulkan.ir.values import ForeignTensor
from ptekit.exir_ext.tuning import Table
from ptekit.exir_ext.wording import readable_size

WORK_GROUP_SIZE = 64
# In an excess, a lacking feature outweighs any size. Work groups weigh least: some devices take too many.
_FOR_A_LACK, _FOR_WORK_GROUPS = 100.0, 1e-4


class Feature(Enum):
    """What Vulkan leaves optional."""

    FLOAT16 = "16-bit floats"
    BYTE_STORAGE = "8-bit storage"


class Quirk(Enum):
    """Where the runtime takes another path on a device, or has been seen to fail on it."""

    ALWAYS_IM2COL = "plain convolutions go through im2col, in a buffer, and sum in the type that they store"
    FLAT_READBACK = "a texture is read back by one row of work groups"
    HALF_PRODUCTS = "cooperative matrices round a float32 product to float16"
    UNSTEADY_PRODUCTS = "products in square work groups vary between runs"


@dataclass(frozen=True)
class Needs:
    texture_extents: Extents = (0, 0, 0)
    # Of the 2D textures into which the runtime rearranges weights.
    weight_texture_extent: int = 0
    buffer_bytes: int = 0
    # Along one axis of a dispatch.
    work_groups: int = 0
    features: frozenset[Feature] = frozenset()
    # A device with one of these would give wrong numbers.
    harmed_by: frozenset[Quirk] = frozenset()

    def __or__(self, other: "Needs") -> "Needs":
        width, height, depth = map(max, self.texture_extents, other.texture_extents)
        return Needs(
            (width, height, depth),
            max(self.weight_texture_extent, other.weight_texture_extent),
            max(self.buffer_bytes, other.buffer_bytes),
            max(self.work_groups, other.work_groups),
            self.features | other.features,
            self.harmed_by | other.harmed_by,
        )


@dataclass(frozen=True)
class Target:
    """By default, what current phones and desktops all have."""

    name: str = "default"
    texture_extents: Extents = (2048, 2048, 2048)
    weight_texture_extent: int = 16384
    buffer_bytes: int = 2**27
    work_groups: int = 65_535
    features: frozenset[Feature] = frozenset()
    quirks: frozenset[Quirk] = frozenset(Quirk) - {Quirk.UNSTEADY_PRODUCTS}
    texture_rank: int = 4
    buffer_rank: int = 8
    # Starting a shader costs about as much as copying this many elements.
    dispatch_cost: int = 4096
    # An Adreno 840 does 450 billion multiplications a second, and reads 44 GB.
    operations_per_byte: int = 10
    # Used wherever a kernel allows one of them.
    preferred_layouts: frozenset[Layout] = frozenset(Layout)
    prefers_float16: bool = False
    # The forms that were fastest on it.
    tuning: Table | None = None

    @property
    def buffer_elements(self) -> int:
        """The most that a shader can write: it gives a buffer's elements one row of work groups."""
        return min(WORK_GROUP_SIZE * self.work_groups, self.buffer_bytes // 4)

    def has_rank_for(self, tensor: Shaped, layout: Layout) -> bool:
        return tensor.rank <= (self.buffer_rank if layout is Layout.BUFFER else self.texture_rank)

    def holds(self, tensor: Shaped, layout: Layout) -> bool:
        return self.has_rank_for(tensor, layout) and not self.excess(to_store(tensor, layout))

    def excess(self, needs: Needs) -> float:
        """0 if the needs are met. Otherwise it grows with the logarithm of each size that is too large."""
        asked = (*needs.texture_extents, needs.weight_texture_extent, needs.buffer_bytes)
        limits = (*self.texture_extents, self.weight_texture_extent, self.buffer_bytes)
        pairs = zip(asked, limits, strict=True)
        return (
            sum(math.log2(size / limit) for size, limit in pairs if size > limit)
            + _FOR_WORK_GROUPS * math.log2(max(needs.work_groups / self.work_groups, 1))
            + _FOR_A_LACK * (len(needs.features - self.features) + len(needs.harmed_by & self.quirks))
        )

    def shortfalls(self, needs: Needs) -> Iterator[str]:
        if self.excess(Needs(needs.texture_extents)):
            asked, limit = map(extents_text, (needs.texture_extents, self.texture_extents))
            yield f"needs a 3D texture of {asked}, and the limit is {limit}"
        if needs.weight_texture_extent > self.weight_texture_extent:
            asked, limit = str(needs.weight_texture_extent), str(self.weight_texture_extent)
            yield f"needs a 2D texture of {asked}, and the limit is {limit}"
        if needs.buffer_bytes > self.buffer_bytes:
            asked, limit = map(readable_size, (needs.buffer_bytes, self.buffer_bytes))
            yield f"binds a buffer of {asked}, and the limit is {limit}"
        yield from sorted(f"needs {each.value}" for each in needs.features - self.features)
        yield from sorted(f"is wrong where {each.value}" for each in needs.harmed_by & self.quirks)
        if needs.work_groups > self.work_groups:
            yield f"dispatches {needs.work_groups:,} work groups, and the limit is {self.work_groups:,}"

    def __and__(self, other: "Target") -> "Target":
        """What both devices can do."""
        width, height, depth = map(min, self.texture_extents, other.texture_extents)
        return Target(
            name=f"{self.name} and {other.name}",
            texture_extents=(width, height, depth),
            weight_texture_extent=min(self.weight_texture_extent, other.weight_texture_extent),
            buffer_bytes=min(self.buffer_bytes, other.buffer_bytes),
            work_groups=min(self.work_groups, other.work_groups),
            features=self.features & other.features,
            quirks=self.quirks | other.quirks,
            texture_rank=min(self.texture_rank, other.texture_rank),
            buffer_rank=min(self.buffer_rank, other.buffer_rank),
            dispatch_cost=max(self.dispatch_cost, other.dispatch_cost),
            operations_per_byte=min(self.operations_per_byte, other.operations_per_byte),
            preferred_layouts=self.preferred_layouts & other.preferred_layouts or frozenset(Layout),
        )


_FOR_HALVES, _FOR_BYTES = frozenset([Feature.FLOAT16]), frozenset([Feature.BYTE_STORAGE])


def to_store(tensor: Shaped, layout: Layout, *, is_written: bool = False) -> Needs:
    features = _FOR_HALVES if tensor.dtype == torch.float16 else frozenset()
    if layout is not Layout.BUFFER:
        return Needs(texture_extents(tensor, layout), features=features)
    elements = math.prod(tensor.bounds)
    if tensor.dtype == torch.uint8 and isinstance(tensor, Tensor) and not isinstance(tensor, ForeignTensor):
        words = math.prod(texture_extents(tensor, Layout.WIDTH))
        return Needs(buffer_bytes=16 * words, work_groups=groups_for(words))
    return Needs(
        buffer_bytes=elements * tensor.dtype.itemsize,
        work_groups=groups_for(elements) if is_written else 0,
        features=_FOR_BYTES if tensor.dtype.itemsize == 1 else features,
    )


def groups_for(threads: int, size: int = WORK_GROUP_SIZE) -> int:
    return -(-threads // size)


def extents_text(extents: Extents) -> str:
    return "x".join(map(str, extents))
