"""What a program needs of a device, and the limits, features and quirks of the devices that it targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch

from ptekit.backends.vulkan.ir import Layout, Shaped, Tensor
from ptekit.backends.vulkan.ir.storage import (
    Extents,
    ceil_div,
    is_packed_int8,
    stored_elements,
    texture_extents,
)
from ptekit.backends.vulkan.ir.values import ForeignTensor
from ptekit.exir_ext.formatting import readable_size
from ptekit.exir_ext.tuning import Table

WORK_GROUP_SIZE = 64
# In `Target.excess`, a missing feature or a harmful quirk outweighs any size.
_MISSING_FEATURE_PENALTY = 100.0
# Too many work groups weigh least, since some devices run them anyway.
_WORK_GROUPS_PENALTY = 1e-4


class Feature(Enum):
    """An optional Vulkan feature."""

    FLOAT16 = "16-bit floats"
    BYTE_STORAGE = "8-bit storage"


class Quirk(Enum):
    """A way in which the runtime takes another path on a device, or has been seen to fail on it.

    The names are part of the file format: a compile spec spells out a target with them.
    """

    ALWAYS_IM2COL = "plain convolutions go through im2col, in a buffer, and sum in the type that they store"
    FLAT_READBACK = "a texture is read back by one row of work groups"
    HALF_PRODUCTS = "cooperative matrices round a float32 matmul to float16"
    UNSTEADY_PRODUCTS = "matmuls in square work groups vary between runs"


@dataclass(frozen=True)
class Needs:
    """The most that something asks of a device. `a | b` is what `a` and `b` need together."""

    texture_extents: Extents = (0, 0, 0)
    # The extent of the 2D textures into which the runtime packs weights.
    weight_texture_extent: int = 0
    buffer_bytes: int = 0
    # The work groups along one axis of a dispatch.
    work_groups: int = 0
    features: frozenset[Feature] = frozenset()
    # The quirks with which a device would give wrong numbers.
    harmed_by: frozenset[Quirk] = frozenset()

    def __or__(self, other: "Needs") -> "Needs":
        width, height, depth = map(max, self.texture_extents, other.texture_extents)
        return Needs(
            texture_extents=(width, height, depth),
            weight_texture_extent=max(self.weight_texture_extent, other.weight_texture_extent),
            buffer_bytes=max(self.buffer_bytes, other.buffer_bytes),
            work_groups=max(self.work_groups, other.work_groups),
            features=self.features | other.features,
            harmed_by=self.harmed_by | other.harmed_by,
        )


@dataclass(frozen=True)
class Target:
    """The devices that a program must run on. The defaults are what current phones and desktops all have."""

    name: str = "default"
    texture_extents: Extents = (2048, 2048, 2048)
    weight_texture_extent: int = 16384
    buffer_bytes: int = 2**27
    work_groups: int = 65_535
    features: frozenset[Feature] = frozenset()
    quirks: frozenset[Quirk] = frozenset(Quirk) - {Quirk.UNSTEADY_PRODUCTS}
    texture_rank: int = 4
    buffer_rank: int = 8
    # Dispatching a shader costs about as much as copying this many elements.
    dispatch_cost: int = 4096
    # An Adreno 840 does 450 billion multiplications a second, and reads 44 GB.
    operations_per_byte: int = 10
    # The layouts to use wherever a kernel allows one of them.
    preferred_layouts: frozenset[Layout] = frozenset(Layout)
    prefers_float16: bool = False
    # Whether im2col is faster than the direct shader for convolutions that the runtime would not give it.
    prefers_im2col: bool = False
    # The tuning table, which has the variants that were fastest on the device.
    tuning: Table | None = None

    @property
    def buffer_elements(self) -> int:
        """Returns the most elements that a shader can write to a buffer, in its one-dimensional dispatch."""
        return min(WORK_GROUP_SIZE * self.work_groups, self.buffer_bytes // 4)

    def has_rank_for(self, tensor: Shaped, layout: Layout) -> bool:
        return tensor.rank <= (self.buffer_rank if layout is Layout.BUFFER else self.texture_rank)

    def holds(self, tensor: Shaped, layout: Layout) -> bool:
        """Says whether the target can store the tensor in this layout."""
        return self.has_rank_for(tensor, layout) and not self.excess(needs_to_store(tensor, layout))

    def excess(self, needs: Needs) -> float:
        """Scores how far the needs exceed the target, with 0 if they are met.

        The score grows with the logarithm of each size that is too large.
        """
        asked = (*needs.texture_extents, needs.weight_texture_extent, needs.buffer_bytes)
        limits = (*self.texture_extents, self.weight_texture_extent, self.buffer_bytes)
        pairs = zip(asked, limits, strict=True)
        return (
            sum(math.log2(size / limit) for size, limit in pairs if size > limit)
            + _WORK_GROUPS_PENALTY * math.log2(max(needs.work_groups / self.work_groups, 1))
            + _MISSING_FEATURE_PENALTY
            * (len(needs.features - self.features) + len(needs.harmed_by & self.quirks))
        )

    def shortfalls(self, needs: Needs) -> Iterator[str]:
        """Yields a phrase for each need that the target does not meet."""
        if self.excess(Needs(needs.texture_extents)):
            asked, limit = map(extents_text, (needs.texture_extents, self.texture_extents))
            yield f"needs a 3D texture of {asked}, and the limit is {limit}"
        if needs.weight_texture_extent > self.weight_texture_extent:
            asked, limit = str(needs.weight_texture_extent), str(self.weight_texture_extent)
            yield f"needs a 2D texture of {asked}, and the limit is {limit}"
        if needs.buffer_bytes > self.buffer_bytes:
            asked, limit = map(readable_size, (needs.buffer_bytes, self.buffer_bytes))
            yield f"binds a buffer of {asked}, and the limit is {limit}"
        yield from sorted(f"needs {feature.value}" for feature in needs.features - self.features)
        yield from sorted(f"is wrong where {quirk.value}" for quirk in needs.harmed_by & self.quirks)
        if needs.work_groups > self.work_groups:
            yield f"dispatches {needs.work_groups:,} work groups, and the limit is {self.work_groups:,}"

    def __and__(self, other: "Target") -> "Target":
        """Returns the target that has only what both devices can do."""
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
            prefers_im2col=self.prefers_im2col and other.prefers_im2col,
        )


_FP16_FEATURES = frozenset([Feature.FLOAT16])
_BYTE_FEATURES = frozenset([Feature.BYTE_STORAGE])


def needs_to_store(tensor: Shaped, layout: Layout, *, is_written: bool = False) -> Needs:
    """Returns what a device needs to store a tensor in this layout and, with `is_written`, to write it."""
    features = _FP16_FEATURES if tensor.dtype == torch.float16 else frozenset()
    if layout is not Layout.BUFFER:
        return Needs(texture_extents(tensor, layout), features=features)
    elements = stored_elements(tensor, layout)
    if is_packed_int8(tensor):
        # A thread writes a block of 16 elements.
        return Needs(
            buffer_bytes=elements, work_groups=groups_for(ceil_div(elements, 16)) if is_written else 0
        )
    if tensor.dtype == torch.uint8 and isinstance(tensor, Tensor) and not isinstance(tensor, ForeignTensor):
        # A uint8 input is packed four to a word: see `wire.BYTES_IN_WORDS`.
        words = math.prod(texture_extents(tensor, Layout.WIDTH))
        return Needs(buffer_bytes=16 * words, work_groups=groups_for(words))
    return Needs(
        buffer_bytes=elements * tensor.dtype.itemsize,
        work_groups=groups_for(elements) if is_written else 0,
        features=_BYTE_FEATURES if tensor.dtype.itemsize == 1 else features,
    )


def groups_for(threads: int, size: int = WORK_GROUP_SIZE) -> int:
    """Returns how many work groups of this size the threads take."""
    return ceil_div(threads, size)


def extents_text(extents: Extents) -> str:
    return "x".join(map(str, extents))
