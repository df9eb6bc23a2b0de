"""ExecuTorch's CUDA runtime: its libraries, and which of AOTInductor's functions they have."""

import io
from functools import cache

from ptekit.backends.cuda.toolchain import wheel_file
from ptekit.exir_ext.running import NativeParts

_PREFIX = "aoti_torch_"
_RUNTIME = ("executorch/backends/cuda/libaoti_cuda_shims.so", "executorch/lib/libexecutorch_backend_cuda.so")


def native_parts() -> NativeParts:
    own = (
        wheel_file("executorch", path)
        for path in ("executorch/lib/libexecutorch_extension_cuda.so", *_RUNTIME)
    )
    return NativeParts([wheel_file("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart.so.13"), *own])


@cache
def provided() -> frozenset[str]:
    libraries = (wheel_file("executorch", path).read_bytes() for path in _RUNTIME)
    return frozenset(name for library in libraries for name in _symbols(library, defined=True))


def missing(library: bytes) -> list[str]:
    """Those that would stop a library from loading."""
    return sorted(_symbols(library, defined=False) - provided())


def is_kernel(name: str) -> bool:
    """Whether a function computes on the GPU, rather than keeps account of tensors."""
    return name == "aoti_torch_index_put_out" or (name.startswith(f"{_PREFIX}cuda_") and "guard" not in name)


def _symbols(library: bytes, *, defined: bool) -> set[str]:
    from elftools.elf.elffile import ELFFile

    table = ELFFile(io.BytesIO(library)).get_section_by_name(".dynsym")
    return {
        symbol.name
        for symbol in table.iter_symbols()  # type: ignore[union-attr]
        if symbol.name.startswith(_PREFIX) and (symbol["st_shndx"] != "SHN_UNDEF") == defined
    }
