"""Finds the CPU kernel that serves each call, for builds that link only the kernels that they need.

The names that start with ET, and their signatures, are those of ExecuTorch's code generator.
"""

from ptekit.exir_ext.kernels.functions_yaml import read_functions_yaml
from ptekit.exir_ext.kernels.index import ETKernelIndex, ETParsedYaml
from ptekit.exir_ext.kernels.keys import KERNEL_KEY_VERSION, ETKernelKey, ETKernelKeyOpArgMeta, ScalarType
from ptekit.exir_ext.kernels.library import KernelLibrary
from ptekit.exir_ext.kernels.needs import Needs

__all__ = [
    "KERNEL_KEY_VERSION",
    "ETKernelIndex",
    "ETKernelKey",
    "ETKernelKeyOpArgMeta",
    "ETParsedYaml",
    "KernelLibrary",
    "Needs",
    "ScalarType",
    "read_functions_yaml",
]
