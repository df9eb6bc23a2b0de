from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.options import Options, boolean, items, option


def _extents(value: Any) -> tuple[int, int, int]:
    sizes = [str(size) for size in items(value.replace("x", ",") if isinstance(value, str) else value)]
    if len(sizes) != 3 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise ValueError("expected three positive whole numbers, as in 2048,2048,2048")
    width, height, depth = map(int, sizes)
    return width, height, depth


@dataclass(frozen=True)
class VulkanOptions(Options):
    exact_gelu: bool = option(False, boolean, "compute GELU to float32 precision, in 16 GPU calls and not 1")
    texture_limits: tuple[int, int, int] = option(
        (16384, 16384, 2048), _extents, "the largest 3D texture of the devices that you deploy to"
    )
    skip_memory_planning: bool = option(False, boolean, "give every tensor memory of its own")
