"""The GPU architectures that can be compiled for."""

import re
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.options import items

WARP_SIZE = 32
_KIB = 1024


@dataclass(frozen=True, order=True)
class Target:
    """A GPU architecture, with its limits. Targets sort from oldest to newest."""

    sm: int
    shared_memory_per_block: int
    threads_per_multiprocessor: int

    def __str__(self) -> str:
        return f"sm_{self.sm}"

    @property
    def is_ampere_or_later(self) -> bool:
        """Says whether the GPU has bfloat16, TF32, and the asynchronous copies that pipelining needs."""
        return self.sm >= 80

    @property
    def has_portable_ptx(self) -> bool:
        """Says whether later GPUs can run its PTX. From sm_90 on, Triton's PTX is architecture-specific."""
        return self.sm < 90

    @property
    def has_runtime_kernels(self) -> bool:
        """Says whether the runtime's own kernels, such as its sort, were compiled for this architecture."""
        return self.sm >= 80

    @property
    def shared_memory_budget(self) -> int:
        """Returns the shared memory that a block may use on every GPU that can run this target's code."""
        if not self.has_portable_ptx:
            return self.shared_memory_per_block
        return min(other.shared_memory_per_block for other in TARGETS if other >= self)


_JETSONS = {"87": "Orin", "110": "Thor"}
# The limits are those of NVIDIA's `cuda::arch_traits`.
TARGETS = (
    Target(75, 64 * _KIB, 1024),
    Target(80, 163 * _KIB, 2048),
    Target(86, 99 * _KIB, 1536),
    Target(89, 99 * _KIB, 1536),
    Target(90, 227 * _KIB, 2048),
    Target(100, 227 * _KIB, 2048),
    Target(103, 227 * _KIB, 2048),
    Target(120, 99 * _KIB, 1536),
)


def parse_targets(value: Any) -> tuple[Target, ...]:
    """Parses one or more targets, each written like `sm_80`, `sm80`, `80` or `8.0`.

    Beside sm_75 and a later target it adds sm_80, whose PTX then serves later GPUs with their tensor cores.
    """
    known = {str(target.sm): target for target in TARGETS}
    numbers = [re.sub(r"^sm_?|\.(?=\d$)", "", str(item).strip().lower()) for item in items(value)]
    for number in numbers:
        if number in _JETSONS:
            raise ValueError(
                f"sm_{number} is a Jetson {_JETSONS[number]}, whose Arm host cannot load code for x86-64"
            )
    if not numbers or not known.keys() >= set(numbers):
        raise ValueError(f"expected one or more of {', '.join(map(str, TARGETS))}")
    targets = {known[number] for number in numbers}
    if known["75"] in targets and len(targets) > 1:
        targets.add(known["80"])
    return tuple(sorted(targets))
