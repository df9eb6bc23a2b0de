"""The delegate's bytes: which library serves which GPU, and where each weight is."""

import struct
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer

_MAGIC = b"ETCUDAFQN0"
_ON_GPU = 1
_MOST_VARIANTS = 256


@dataclass(frozen=True)
class Variant:
    sm: int
    # The oldest architecture that can compile its PTX, or 0.
    ptx: int
    # If so, it serves only GPUs that no other variant is for.
    is_fallback: bool
    key: str


@dataclass(frozen=True)
class Weight:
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
        def text(value: str) -> bytes:
            return struct.pack("<I", len(value.encode())) + value.encode()

        parts = [_MAGIC, struct.pack("<I", len(self.variants))]
        for variant in self.variants:
            parts += [struct.pack("<3I", variant.sm, variant.ptx, variant.is_fallback), text(variant.key)]
        parts.append(struct.pack("<I", len(self.weights)))
        for weight in self.weights:
            rank = len(weight.sizes)
            layout = (weight.bytes, weight.scalar_type, _ON_GPU, 0, rank, *weight.sizes, *weight.strides)
            parts += [text(weight.name), text(weight.key), struct.pack(f"<QiiqI{2 * rank}q", *layout)]
        return b"".join(parts)

    @classmethod
    def parse(cls, data: bytes | memoryview) -> "Payload":
        source, position = Flatbuffer(data), 0

        def take(size: int) -> memoryview:
            nonlocal position
            source.spend(1 + size // 8)
            position += size
            return source.bytes(position - size, size)

        def numbers(layout: str) -> tuple[Any, ...]:
            return struct.unpack(layout, take(struct.calcsize(layout)))

        def text() -> str:
            return str(take(*numbers("<I")), errors="replace")

        def variant() -> Variant:
            sm, ptx, flags = numbers("<3I")
            return Variant(sm, ptx, bool(flags & 1), text())

        def weight() -> Weight:
            name, key = text(), text()
            size, scalar_type, _, _, rank = numbers("<QiiqI")
            return Weight(name, key, size, scalar_type, numbers(f"<{rank}q"), numbers(f"<{rank}q"))

        if take(len(_MAGIC)) != _MAGIC:
            raise Damaged(f"a CUDA delegate does not start with {_MAGIC.decode()}")
        variants = [variant() for _ in range(*numbers("<I"))]
        if not 0 < len(variants) <= _MOST_VARIANTS:
            raise Damaged(f"a CUDA delegate has {len(variants)} libraries")
        return cls(variants, [weight() for _ in range(*numbers("<I"))])
