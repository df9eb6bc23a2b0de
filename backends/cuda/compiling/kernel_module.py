"""Imports a Triton kernel from its source text."""

import linecache
from types import ModuleType


def load_kernel_module(name: str, source: str) -> ModuleType:
    """Executes a kernel's source as a module, under a file name that is the same on every machine."""
    # Triton reads the source back by file name, and puts that name into assertions.
    file = f"<ptekit>/{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = ModuleType(name)
    module.__file__ = file
    exec(compile(source, file, "exec"), vars(module))
    return module
