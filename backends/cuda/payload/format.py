"""The delegate's bytes, which say which library serves which GPU, and where each weight is."""

import struct
from dataclasses import dataclass

from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer

_MAGIC = b"ETCUDAFQN0"
_CUDA_DEVICE_TYPE = 1
_FALLBACK_FLAG = 1
_MAX_VARIANTS = 256
# These are `struct` formats. A variant has its SM, its PTX version and its flags.
_COUNT = "<I"
_VARIANT_FIELDS = "<3I"
# A weight has its size in bytes, its dtype, its device type, its storage offset and its rank.
_WEIGHT_FIELDS = "<QiiqI"


@dataclass(frozen=True)
class Variant:
    """The library for one GPU architecture."""

    sm: int
    # The oldest architecture that can compile the library's PTX, or 0 if the PTX is not offered.
    ptx: int
    # A fallback serves only the GPUs that no other variant is for.
    is_fallback: bool
    # The library's key in the named data.
    key: str


@dataclass(frozen=True)
class Weight:
    """A tensor that the library asks for by `name`, and that the named data has under `key`."""

    name: str
    key: str
    bytes: int
    scalar_type: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Payload:
    variants: list[Variant]
    weights: list[Weight]

    def to_bytes(self) -> bytes:
        parts = [_MAGIC, struct.pack(_COUNT, len(self.variants))]
        for variant in self.variants:
            flags = _FALLBACK_FLAG if variant.is_fallback else 0
            parts += [struct.pack(_VARIANT_FIELDS, variant.sm, variant.ptx, flags), _string(variant.key)]
        parts.append(struct.pack(_COUNT, len(self.weights)))
        for weight in self.weights:
            rank = len(weight.sizes)
            parts += [
                _string(weight.name),
                _string(weight.key),
                struct.pack(_WEIGHT_FIELDS, weight.bytes, weight.scalar_type, _CUDA_DEVICE_TYPE, 0, rank),
                struct.pack(f"<{2 * rank}q", *weight.sizes, *weight.strides),
            ]
        return b"".join(parts)

    @classmethod
    def parse(cls, data: bytes | memoryview) -> "Payload":
        """Reads a payload, and raises Damaged if it is malformed."""
        reader = _Reader(data)
        if reader.take(len(_MAGIC)) != _MAGIC:
            raise Damaged(f"a CUDA delegate does not start with {_MAGIC.decode()}")
        variants = [reader.variant() for _ in range(reader.count())]
        if not 0 < len(variants) <= _MAX_VARIANTS:
            raise Damaged(f"a CUDA delegate has {len(variants)} libraries")
        return cls(variants, [reader.weight() for _ in range(reader.count())])


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack(_COUNT, len(encoded)) + encoded


class _Reader:
    """Reads a payload from front to back, within the bounds and the budget of work of a `Flatbuffer`."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._source = Flatbuffer(data)
        self._position = 0

    def take(self, size: int) -> memoryview:
        self._source.spend(1 + size // 8)
        start = self._position
        self._position += size
        return self._source.bytes(start, size)

    def integers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def count(self) -> int:
        return self.integers(_COUNT)[0]

    def string(self) -> str:
        return str(self.take(self.count()), errors="replace")

    def variant(self) -> Variant:
        sm, ptx, flags = self.integers(_VARIANT_FIELDS)
        return Variant(sm, ptx, is_fallback=bool(flags & _FALLBACK_FLAG), key=self.string())

    def weight(self) -> Weight:
        name = self.string()
        key = self.string()
        size, scalar_type, _device_type, _offset, rank = self.integers(_WEIGHT_FIELDS)
        sizes = self.integers(f"<{rank}q")
        strides = self.integers(f"<{rank}q")
        return Weight(name, key, size, scalar_type, sizes, strides)
