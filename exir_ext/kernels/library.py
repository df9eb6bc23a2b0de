"""The kernels that a runtime is built with, from any number of YAML files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path

from torchgen.model import BackendMetadata, NativeFunction

from ptekit.exir_ext.kernels.functions_yaml import read_entries
from ptekit.exir_ext.kernels.index import ETKernelIndex
from ptekit.exir_ext.kernels.keys import ETKernelKey
from ptekit.exir_ext.kernels.signature import qualified_name, runtime_key

_SHIPPED = ("portable/functions.yaml", "portable/custom_ops.yaml", "quantized/quantized.yaml")


@dataclass(frozen=True)
class CpuKernel:
    """A C++ function, as it is registered for one operator and key."""

    function: NativeFunction
    key: ETKernelKey
    metadata: BackendMetadata

    @property
    def cpp_name(self) -> str:
        return f"{self.metadata.cpp_namespace}::{self.metadata.kernel}"


@dataclass(frozen=True)
class KernelLibrary:
    """CPU kernels, by their operator's full name, such as `aten::add.out`, and by the runtime's key."""

    _operators: dict[str, tuple[NativeFunction, ETKernelIndex]] = field(default_factory=dict)

    @staticmethod
    @cache
    def shipped() -> KernelLibrary:
        """Returns the portable and quantized kernels that come with ExecuTorch."""
        folder = Path(str(files("executorch.kernels.portable"))).parent
        return KernelLibrary().extended(folder / name for name in _SHIPPED)

    def extended(self, paths: Iterable[str | os.PathLike[str]]) -> KernelLibrary:
        """Returns a library with these files' kernels too. For one operator and key, the last file wins."""
        operators = dict(self._operators)
        entries = (entry for path in paths for entry in read_entries(Path(path)) if entry.kernels)
        for entry in entries:
            function = entry.function
            name = qualified_name(function)
            kernels = {runtime_key(function, key): kernel for key, kernel in entry.kernels.items()}
            index = ETKernelIndex({function.func.name: kernels})
            if name in operators:
                _, earlier = operators[name]
                index = ETKernelIndex.merge_indices(earlier, index)
            operators[name] = (function, index)
        return KernelLibrary(operators)

    def __contains__(self, operator: object) -> bool:
        return operator in self._operators

    def find(self, operator: str, key: ETKernelKey) -> CpuKernel | None:
        """Returns the kernel that the runtime would choose for a call, or None if it would find none."""
        if operator not in self._operators:
            return None
        function, index = self._operators[operator]
        match = index.lookup(function.func.name, key)
        return CpuKernel(function, *match) if match else None
