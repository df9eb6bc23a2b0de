"""An index of operators' kernels, by kernel key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchgen.model import (
    BackendIndex,
    BackendMetadata,
    DispatchKey,
    NativeFunction,
    NativeFunctionsGroup,
    OperatorName,
)

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.kernels.keys import DEFAULT_KEY, ETKernelKey

Kernels = dict[ETKernelKey, BackendMetadata]
BackendIndices = Mapping[DispatchKey, Mapping[OperatorName, BackendMetadata]]


@dataclass(frozen=True)
class ETKernelIndex:
    """Maps each operator to its kernels, by key.

    An OperatorName has no namespace, so one index cannot tell `aten::add.out` from `mine::add.out`.
    """

    index: dict[OperatorName, Kernels]

    def has_kernels(self, g: NativeFunction | NativeFunctionsGroup) -> bool:
        return bool(self.get_kernels(g))

    def get_kernels(self, g: NativeFunction | NativeFunctionsGroup) -> Kernels:
        function = g.functional if isinstance(g, NativeFunctionsGroup) else g
        return self.index.get(function.func.name, {})

    def lookup(self, operator: OperatorName, key: ETKernelKey) -> tuple[ETKernelKey, BackendMetadata] | None:
        """Finds a kernel as the runtime does: the one whose key has the same text, or else the default."""
        kernels = self.index.get(operator, {})
        for wanted in (key.to_native_string(), DEFAULT_KEY.to_native_string()):
            for known, kernel in kernels.items():
                if known.to_native_string() == wanted:
                    return known, kernel
        return None

    @staticmethod
    def grow_from_backend_indices(
        kernel_index: dict[OperatorName, Kernels], backend_indices: BackendIndices
    ) -> None:
        """Makes each kernel of `backend_indices` its operator's default. Of several, the last wins."""
        for kernels in backend_indices.values():
            for operator, kernel in kernels.items():
                kernel_index.setdefault(operator, {})[DEFAULT_KEY] = kernel

    @staticmethod
    def from_backend_indices(backend_indices: BackendIndices) -> ETKernelIndex:
        return ETKernelIndex({}).grow(backend_indices)

    def grow(self, backend_indices: BackendIndices) -> ETKernelIndex:
        self.grow_from_backend_indices(self.index, backend_indices)
        return self

    @staticmethod
    def merge_indices(index_a: ETKernelIndex, index_b: ETKernelIndex) -> ETKernelIndex:
        """Returns a new index. Where both have the same operator and key, `index_b` wins."""
        merged = {operator: dict(kernels) for operator, kernels in index_a.index.items()}
        for operator, kernels in index_b.index.items():
            merged.setdefault(operator, {}).update(kernels)
        return ETKernelIndex(merged)

    def _to_backend_index(self) -> BackendIndex:
        """Converts the index for torchgen, which allows only one kernel per operator."""
        for operator, kernels in self.index.items():
            if list(kernels) != [DEFAULT_KEY]:
                fault = f"{len(kernels)} kernels" if len(kernels) > 1 else "no default kernel"
                raise PtekitError(
                    f"a BackendIndex holds one default kernel per operator, and {operator} has {fault}"
                )
        defaults = {operator: kernels[DEFAULT_KEY] for operator, kernels in self.index.items()}
        return BackendIndex(
            DispatchKey.CPU, use_out_as_primary=False, device_guard=False, external=False, index=defaults
        )


class ETParsedYaml(NamedTuple):
    """The operators that a YAML file declares, and their kernels."""

    native_functions: list[NativeFunction]
    kernel_index: ETKernelIndex
