"""Builds the shared library from AOTInductor's C++, with the kernels and the manifest embedded as data."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from ptekit.backends.cuda.compiling.cache import cached
from ptekit.backends.cuda.compiling.toolchain import cuda_includes
from ptekit.backends.cuda.payload.manifest import MANIFEST_SYMBOL, Manifest
from ptekit.exir_ext.compilers import compiler_version, host_compiler, run
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.wheel import wheel_file

_INCLUDE = Path(__file__).with_name("include")
_INTERFACE = Path(__file__).with_name("interface.cpp")
# Precompiling the headers takes as long as parsing them twice, so it waits until a process has done that.
_COMPILES_BEFORE_PRECOMPILING = 2
_compile_count = itertools.count()


def interface_object() -> bytes:
    """Returns the object file of `interface.cpp`, which is the same for all models."""
    return cached(
        "interface",
        compiler_version(host_compiler()),
        lambda: _compile(_INTERFACE.read_text(), "-DPTEKIT_DEFINE_NEWER_FUNCTIONS"),
    )


def model_object(source: str) -> bytes:
    """Returns the object file of a model's own source."""
    flags = []
    if next(_compile_count) >= _COMPILES_BEFORE_PRECOMPILING:
        flags.append(f"-I{_precompiled_headers().path}")
    return _compile(source, *flags)


def link(objects: Mapping[str, bytes], images: Mapping[str, bytes], manifest: Manifest) -> bytes:
    """Links object files, given by file name, with the kernels' fat binaries, given by symbol."""
    data = dict(images)
    data[MANIFEST_SYMBOL] = manifest.to_json()
    for kernel in manifest.kernels:
        data[kernel.shared_bytes_symbol] = kernel.shared_bytes.to_bytes(4, "little")
    files = {**objects, **data, "data.s": _assembly_embedding(data).encode()}
    with ScratchFolder() as folder:
        compiler = host_compiler()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        # Linking against an empty stub is enough to make the library ask for the driver when it is loaded.
        stub = ("-xc++", "/dev/null", "-Wl,-soname,libcuda.so.1")
        run(compiler, "-shared", *stub, "-o", "driver.so", cwd=folder)
        inputs = (*objects, "data.s", "-Wl,--no-as-needed", "driver.so")
        run(compiler, "-shared", "-s", "-Wl,-Bsymbolic", *inputs, "-o", "model.so", cwd=folder)
        return (folder / "model.so").read_bytes()


def _assembly_embedding(symbols: Iterable[str]) -> str:
    """Returns assembly that defines each symbol as the contents of the file of the same name."""
    lines = ['.section .note.GNU-stack, "", @progbits', ".section .rodata"]
    for symbol in symbols:
        lines += [
            ".balign 16",
            f".globl {symbol}",
            f"{symbol}:",
            f'.incbin "{symbol}"',
            f".size {symbol}, . - {symbol}",
        ]
    return "\n".join(lines) + "\n"


def _compile(source: str, *extra_flags: str) -> bytes:
    with ScratchFolder() as scratch:
        (scratch / "model.cpp").write_text(source)
        run(host_compiler(), *extra_flags, *_flags(), "-include", "prelude.h", "-c", "model.cpp", cwd=scratch)
        return (scratch / "model.o").read_bytes()


@cache
def _precompiled_headers() -> ScratchFolder:
    """Precompiles the prelude, which changes no output. At over 100 MB, it lasts only for this process."""
    folder = ScratchFolder()
    output = folder.path / "prelude.h.gch"
    run(host_compiler(), *_flags(), "-xc++-header", _INCLUDE / "prelude.h", "-o", output)
    return folder


def _flags() -> tuple[str, ...]:
    headers = wheel_file("torch", "torch/include")
    return (
        "-std=c++20",
        # The host code only allocates and launches, and -O1 takes half as long again on a deep model.
        "-Og",
        *("-fPIC", "-DNDEBUG", "-DUSE_CUDA", "-march=x86-64", "-mtune=generic"),
        # Each library keeps its own statics, and can be unloaded.
        "-fno-gnu-unique",
        *(f"-I{_INCLUDE}", f"-I{headers}", *cuda_includes()),
        # Error messages would otherwise hold this machine's paths to the headers.
        f"-ffile-prefix-map={headers}/=",
    )
