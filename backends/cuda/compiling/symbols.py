"""The libraries of ExecuTorch's CUDA runtime, and which of AOTInductor's C functions they define."""

import io
from functools import cache
from pathlib import Path

from ptekit.exir_ext.running import NativeParts, Replay
from ptekit.exir_ext.wheel import wheel_file

_PREFIX = "aoti_torch_"
_EXTENSION_LIBRARY = "executorch/lib/libexecutorch_extension_cuda.so"
_RUNTIME_LIBRARIES = (
    "executorch/backends/cuda/libaoti_cuda_shims.so",
    "executorch/lib/libexecutorch_backend_cuda.so",
)


def native_parts() -> NativeParts:
    """Returns the shared libraries that a native runner needs for the CUDA delegate."""
    cudart = wheel_file("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart.so.13")
    delegate = [wheel_file("executorch", path) for path in (_EXTENSION_LIBRARY, *_RUNTIME_LIBRARIES)]
    return NativeParts(
        [cudart, *delegate],
        sources=[Path(__file__).with_name("bundle_hooks.cpp")],
        replay=Replay(name_spec="method_name", warm_up_calls=3),
    )


@cache
def provided() -> frozenset[str]:
    """Returns the `aoti_torch_` functions that the runtime defines."""
    libraries = (wheel_file("executorch", path).read_bytes() for path in _RUNTIME_LIBRARIES)
    return frozenset(name for library in libraries for name in _symbols(library, defined=True))


def missing(library: bytes) -> list[str]:
    """Returns the functions that a library needs and the runtime lacks. Any of them stops it from loading."""
    return sorted(_symbols(library, defined=False) - provided())


def is_kernel(name: str) -> bool:
    """Says whether one of the runtime's functions computes on the GPU, rather than manages tensors."""
    return name == "aoti_torch_index_put_out" or (name.startswith(f"{_PREFIX}cuda_") and "guard" not in name)


def _symbols(library: bytes, *, defined: bool) -> set[str]:
    from elftools.elf.elffile import ELFFile

    table = ELFFile(io.BytesIO(library)).get_section_by_name(".dynsym")
    return {
        symbol.name
        for symbol in table.iter_symbols()  # type: ignore[union-attr]
        if symbol.name.startswith(_PREFIX) and (symbol["st_shndx"] != "SHN_UNDEF") == defined
    }
