"""Builds the host library: AOTInductor's C++, with the kernels and the manifest as data."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from ptekit.backends.cuda.cache import cached
from ptekit.backends.cuda.library import MANIFEST, Kernel, Manifest
from ptekit.backends.cuda.toolchain import compiler_version, cuda_includes, host_compiler, run, wheel_file
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.scratch import ScratchFolder

_INCLUDE = Path(__file__).with_name("include")
# Precompiling the headers takes as long as reading them twice, so it waits until a process has.
_COMPILES_BEFORE_PRECOMPILING = 2
_compiles = itertools.count()


def interface_object() -> bytes:
    """The half of every library that is the same for all models."""
    return cached(
        "interface",
        compiler_version(host_compiler()),
        lambda: _compile(_interface(), "-DPTEKIT_DEFINE_NEWER_FUNCTIONS"),
    )


def model_object(wrapper: str, kernels: Iterable[Kernel] = ()) -> bytes:
    before, interface, after = wrapper.partition(_interface().strip())
    if not interface:
        raise PtekitError("AOTInductor's wrapper does not hold its interface.cpp, as torch 2.15's does")
    declarations = "".join(f'extern "C" const unsigned {each.shared_bytes_symbol};\n' for each in kernels)
    flags = [f"-I{_precompiled_headers().path}"] if next(_compiles) >= _COMPILES_BEFORE_PRECOMPILING else []
    return _compile(declarations + before + after, *flags)


def link(objects: Mapping[str, bytes], images: Mapping[str, bytes], manifest: Manifest) -> bytes:
    """`objects` are by file name, and `images` by symbol."""
    # The library has no weights of its own, but refers to where they would start.
    data = {**images, MANIFEST: manifest.to_json(), "_binary_constants_bin_start": bytes(1)}
    data |= {each.shared_bytes_symbol: each.shared_bytes.to_bytes(4, "little") for each in manifest.kernels}
    lines = ['.section .note.GNU-stack, "", @progbits', ".section .rodata"]
    lines += [line for symbol in data for line in _embedding(symbol)]
    files = {**objects, **data, "data.s": "\n".join([*lines, ""]).encode()}
    with ScratchFolder() as folder:
        compiler = host_compiler()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        # An empty stand-in is enough to make the library ask for the driver when it is loaded.
        run(
            compiler,
            "-shared",
            "-xc++",
            "/dev/null",
            "-Wl,-soname,libcuda.so.1",
            "-o",
            "driver.so",
            cwd=folder,
        )
        inputs = (*objects, "data.s", "-Wl,--no-as-needed", "driver.so")
        run(compiler, "-shared", "-s", "-Wl,-Bsymbolic", *inputs, "-o", "model.so", cwd=folder)
        return (folder / "model.so").read_bytes()


def _embedding(symbol: str) -> list[str]:
    return [
        ".balign 16",
        f".globl {symbol}",
        f"{symbol}:",
        f'.incbin "{symbol}"',
        f".size {symbol}, . - {symbol}",
    ]


def _interface() -> str:
    return wheel_file("torch", "torch/_inductor/codegen/aoti_runtime/interface.cpp").read_text()


def _compile(source: str, *own_flags: str) -> bytes:
    with ScratchFolder() as scratch:
        (scratch / "model.cpp").write_text(source)
        run(
            host_compiler(),
            *own_flags,
            *_flags(),
            "-include",
            "prelude.h",
            "-c",
            "model.cpp",
            cwd=scratch,
        )
        return (scratch / "model.o").read_bytes()


@cache
def _precompiled_headers() -> ScratchFolder:
    """They give the same code. At over 100 MB, they last only as long as the process."""
    folder = ScratchFolder()
    run(
        host_compiler(),
        *_flags(),
        "-xc++-header",
        _INCLUDE / "prelude.h",
        "-o",
        folder.path / "prelude.h.gch",
    )
    return folder


def _flags() -> tuple[str, ...]:
    headers = wheel_file("torch", "torch/include")
    return (
        # The host code only allocates and launches, and -O1 takes half as long again over a deep model's.
        *("-std=c++20", "-Og", "-fPIC", "-DNDEBUG", "-DUSE_CUDA", "-march=x86-64", "-mtune=generic"),
        # Each library keeps its own statics, and can be unloaded.
        "-fno-gnu-unique",
        *(f"-I{_INCLUDE}", f"-I{headers}", *cuda_includes()),
        # Error messages hold the paths of headers.
        f"-ffile-prefix-map={headers}/=",
    )
