"""What a GPU demands of a launch, and Triton's interpreter does not."""

import ctypes
import math
from collections.abc import Mapping

from ptekit.backends.cuda.payload.manifest import KernelInfo
from ptekit.backends.cuda.targets import TARGETS, WARP_SIZE
from ptekit.exir_ext.errors import PtekitError

# These are the same for every target.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS_PER_BLOCK = 1024
_MAX_REGISTERS_PER_THREAD = 255
_MAX_REGISTERS_PER_BLOCK = 65536
# A thread's registers are allocated in units of 8, and a block's warps are spread over 4 register files.
_REGISTER_UNIT = 8
_WARP_UNIT = 4


class LaunchShape(ctypes.Structure):
    """A launch's configuration, as `driver.cpp` passes it."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        # This is 48 KiB, unless the host code has called `cuFuncSetAttribute`.
        ("allowed_shared_bytes", ctypes.c_uint),
    )


def shared_bytes_per_block(sm: int) -> int:
    """Returns a GPU's limit. For a GPU that is no target, it is the least that any target has."""
    limits = {target.sm: target.shared_memory_per_block for target in TARGETS}
    return limits.get(sm, min(limits.values()))


def require_launchable(kernel: KernelInfo, shape: LaunchShape) -> None:
    """Raises an error if a GPU would refuse the launch, or if the kernel was compiled for another."""
    grid = list(shape.grid)
    if not all(0 < extent <= limit for extent, limit in zip(grid, _MAX_GRID, strict=True)):
        raise PtekitError(f"no GPU takes the grid {grid}")

    threads = math.prod(shape.block)
    if threads > _MAX_THREADS_PER_BLOCK:
        raise PtekitError(f"no GPU takes a block of {threads} threads")
    if list(shape.block) != [WARP_SIZE * kernel.warps, 1, 1]:
        raise PtekitError(f"it was compiled for {kernel.warps} warps, not for the block {list(shape.block)}")

    registers = _round_up(kernel.registers, _REGISTER_UNIT) * WARP_SIZE * _round_up(kernel.warps, _WARP_UNIT)
    if kernel.registers > _MAX_REGISTERS_PER_THREAD or registers > _MAX_REGISTERS_PER_BLOCK:
        raise PtekitError(f"no GPU has {kernel.registers} registers for each of {threads} threads")

    if shape.shared_bytes != kernel.shared_bytes:
        raise PtekitError(
            f"it uses {kernel.shared_bytes} bytes of shared memory, and was given {shape.shared_bytes}"
        )
    if shape.shared_bytes > shape.allowed_shared_bytes:
        raise PtekitError(
            f"it takes {shape.shared_bytes} bytes of shared memory, "
            f"and more than {shape.allowed_shared_bytes} needs cuFuncSetAttribute"
        )


def require_aligned(kernel: KernelInfo, arguments: Mapping[str, float]) -> None:
    """Raises an error if an argument breaks an assumption on which Triton vectorized loads and stores.

    On a GPU, such a pointer faults, and such a size or stride faults or masks the wrong elements.
    """
    for name, divisor in kernel.divisors.items():
        if remainder := arguments[name] % divisor:
            raise PtekitError(
                f"misaligned argument: it was compiled for {name} to be a multiple of {divisor}, "
                f"and the remainder is {remainder}"
            )


def _round_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit
