from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.vulkan.ir import Layout
from ptekit.backends.vulkan.ir.storage import TEXTURES
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.options import Options, boolean, items, option

# The runtime would misread specs of these names as numbers. It needs neither: every tensor has its layout.
_SPEC_KEYS = {"storage_type_override": "preferred_storage", "memory_layout_override": "preferred_packing"}


def _extents(value: Any) -> tuple[int, int, int]:
    sizes = [str(size) for size in items(value.replace("x", ",") if isinstance(value, str) else value)]
    if len(sizes) != 3 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise ValueError("expected three positive whole numbers, as in 2048,2048,2048")
    width, height, depth = map(int, sizes)
    return width, height, depth


def _one_of(**names: str) -> Callable[[Any], str | None]:
    """Takes our names, and those of stock's enumerations."""

    def parse(value: Any) -> str | None:
        text = str(getattr(value, "name", value)).strip()
        if value is None or text.upper().startswith("DEFAULT"):
            return None
        for ours, stocks in names.items():
            if text.lower() in (ours, stocks.lower()):
                return ours
        raise ValueError(f"expected {' or '.join(names)}")

    return parse


@dataclass(frozen=True)
class VulkanOptions(Options):
    exact_gelu: bool = option(False, boolean, "compute GELU to float32 precision, in 16 GPU calls and not 1")
    texture_limits: tuple[int, int, int] = option(
        Target.texture_extents, _extents, "the largest 3D texture of the devices that you deploy to"
    )
    skip_memory_planning: bool = option(False, boolean, "give every tensor memory of its own")
    force_fp16: bool = option(False, boolean, "store and compute in float16 where that cannot overflow a sum")
    downcast_64_bit: bool = option(True, boolean, "lower int64 as int32; if false, it stays on the CPU")
    storage_type_override: str | None = option(
        None,
        _one_of(buffer="BUFFER", texture="TEXTURE_3D"),
        "buffer or texture, wherever an operator allows it",
    )
    memory_layout_override: str | None = option(
        None,
        _one_of(width="TENSOR_WIDTH_PACKED", channels="TENSOR_CHANNELS_PACKED"),
        "width or channels: how textures are packed, wherever an operator allows it",
    )

    @property
    def target(self) -> Target:
        preferred: Iterable[Layout] = TEXTURES if self.storage_type_override else Layout
        if self.storage_type_override == "buffer":
            preferred = [Layout.BUFFER]
        elif self.memory_layout_override:
            preferred = [Layout[self.memory_layout_override.upper()]]
        return Target(texture_extents=self.texture_limits, preferred_layouts=frozenset(preferred))

    def to_compile_specs(self) -> list[CompileSpec]:
        return [
            CompileSpec(_SPEC_KEYS.get(spec.key, spec.key), spec.value) for spec in super().to_compile_specs()
        ]

    @classmethod
    def from_compile_specs(cls, specs: Iterable[CompileSpec]) -> Self:
        names = {key: name for name, key in _SPEC_KEYS.items()}
        return super().from_compile_specs(
            CompileSpec(names.get(spec.key, spec.key), spec.value) for spec in specs
        )
