"""The GPU architectures that can be compiled for."""

import re
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.options import items

_KIB = 1024


@dataclass(frozen=True, order=True)
class Target:
    sm: int
    shared_memory_per_block: int
    threads_per_multiprocessor: int

    def __str__(self) -> str:
        return f"sm_{self.sm}"

    @property
    def has_bfloat16(self) -> bool:
        """It came with Ampere, as did TF32 and the asynchronous copies that pipelining needs."""
        return self.sm >= 80

    @property
    def has_portable_ptx(self) -> bool:
        """From sm_90 on, Triton emits `a` code, which runs on that architecture alone."""
        return self.sm < 90

    @property
    def has_runtime_kernels(self) -> bool:
        """Whether the runtime's own kernels, as for sorting, were compiled for it."""
        return self.sm >= 80

    @property
    def shared_memory_budget(self) -> int:
        """A kernel whose PTX runs on later GPUs must fit the least of them."""
        hosts = [other for other in TARGETS if other == self or (self.has_portable_ptx and other > self)]
        return min(host.shared_memory_per_block for host in hosts)


_JETSONS = {"87": "Orin", "110": "Thor"}
# From NVIDIA's `cuda::arch_traits`.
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
    """Reads one or more of `sm_80`, `sm80`, `80` and `8.0`."""
    known = {str(target.sm): target for target in TARGETS}
    numbers = [re.sub(r"^sm_?|\.(?=\d$)", "", str(item).strip().lower()) for item in items(value)]
    for number in _JETSONS.keys() & numbers:
        raise ValueError(
            f"sm_{number} is a Jetson {_JETSONS[number]}, whose Arm host cannot load code for x86-64"
        )
    if not numbers or not known.keys() >= set(numbers):
        raise ValueError(f"expected one or more of {', '.join(map(str, TARGETS))}")
    return tuple(sorted({known[number] for number in numbers}))
