"""Builds a bundle's runner, and gathers the runtime's libraries."""

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from ptekit.exir_ext.compilers import host_compiler, run
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.running import NativeParts
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.wheel import executorch_file
from ptekit.frontend.discovery import backend_for

_RUNNER = Path(__file__).with_name("runner")
# Sources include one another by their paths from here.
_ROOT = Path(__file__).parents[2]
# These libraries hold the CPU kernels, and also the copies between host and device.
_CPU_LIBRARIES = ("threadpool", "kernels_optimized", "kernels_quantized")


def require_compiler() -> None:
    if platform.system() != "Linux":
        raise UsageError(f"a bundle is for Linux, and is made on Linux, not on {platform.system()}")
    host_compiler("a bundle")


def cpu_parts() -> NativeParts:
    return NativeParts([executorch_file(f"lib/libexecutorch_{name}.so") for name in _CPU_LIBRARIES])


def parts_for(delegate_id: str, program: Path) -> NativeParts:
    """Returns the libraries and sources that run a delegate. `program` is only named in errors."""
    if not (backend := backend_for(delegate_id)):
        raise UsageError(f"{program} has a delegate {delegate_id}, for which ptekit has no backend")
    if backend.native_parts:
        return backend.native_parts()
    if not (runtime := backend.find_runtime()):
        raise UsageError(
            f"{program} needs the runtime for {backend.name}: "
            f"set PTEKIT_{backend.name.upper()}_RUNTIME to its library"
        )
    return NativeParts([Path(library) for library in runtime.libraries])


def add_parts(parts: NativeParts, name: str, folder: Path) -> list[str]:
    """Copies or builds the parts into a bundle, and returns the libraries to load, relative to `folder`."""
    libraries = list(parts.libraries)
    for library in libraries:
        shutil.copyfile(library, folder / "lib" / library.name)
    if parts.sources:
        libraries.append(_build_library(parts.sources, f"lib{name}.so", folder))
    return [f"lib/{library.name}" for library in libraries]


def build_runner(folder: Path) -> None:
    """Builds `check`. Its code is in a library, which a process with a simulated driver can also load."""
    add_parts(NativeParts([executorch_file("lib/libexecutorch.so")]), "core", folder)
    _build_library(sorted(_RUNNER.glob("*.cpp")), "libcheck.so", folder)
    with ScratchFolder() as scratch:
        main = scratch / "main.cpp"
        main.write_text(
            'extern "C" int ptekit_check(int, char**);\n'
            "int main(int argc, char** argv) { return ptekit_check(argc, argv); }"
        )
        _compile(folder, main, "-lcheck", "-Wl,-rpath,$ORIGIN/lib", "-o", "check")


def _build_library(sources: Sequence[Path], name: str, folder: Path) -> Path:
    includes = (
        _ROOT,
        executorch_file("include"),
        executorch_file("include/executorch/runtime/core/portable_type/c10"),
    )
    with ScratchFolder() as scratch:
        # The sources are compiled as one unit, since reading ExecuTorch's headers takes most of the time.
        for source in sources:
            shutil.copyfile(source, scratch / source.name)
        unit = scratch / "whole.cc"
        unit.write_text("".join(f'#include "{source.name}"\n' for source in sources))

        compile_flags = ["-std=c++17", "-shared", "-fPIC"]
        compile_flags += ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
        compile_flags += [f"-I{path.absolute()}" for path in includes]
        compile_flags += [f"-ffile-prefix-map={path}/=" for path in (*includes, scratch)]
        link_flags = ["-lexecutorch", "-ldl", "-Wl,-rpath,$ORIGIN", f"-Wl,-soname,{name}"]
        _compile(folder, *compile_flags, unit, *link_flags, "-o", f"lib/{name}")
    return folder / "lib" / name


def _compile(folder: Path, *arguments: str | Path) -> None:
    run(host_compiler("a bundle"), "-s", "-Llib", *arguments, cwd=folder)
