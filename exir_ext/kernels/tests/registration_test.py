"""Tests that the generated registration code compiles, and matches the kernels in ExecuTorch's wheel."""

import re
import subprocess
from importlib.resources import files
from pathlib import Path

from ptekit.exir_ext.kernels import ETKernelKey, KernelLibrary, read_functions_yaml
from ptekit.exir_ext.kernels.registration import registration_source
from ptekit.exir_ext.kernels.signature import qualified_name

WHEEL = Path(str(files("executorch.exir"))).parent


def symbols(*arguments):
    listing = subprocess.run(
        ["nm", "--demangle", *arguments], capture_output=True, text=True, check=True
    ).stdout
    return set(re.findall(r" [UT] (torch::executor::native::.*)", listing))


def test_the_code_for_every_portable_kernel_compiles_and_names_the_wheels_own_functions(tmp_path):
    functions = read_functions_yaml(WHEEL / "kernels/portable/functions.yaml").native_functions
    kernels = [
        KernelLibrary.shipped().find(qualified_name(function), ETKernelKey()) for function in functions
    ]
    (tmp_path / "all.cpp").write_text(registration_source(kernels))
    includes = [f"-I{WHEEL}/include", f"-I{WHEEL}/include/executorch/runtime/core/portable_type/c10"]
    command = ["g++", "-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, "-c", "all.cpp"]
    subprocess.run(command, cwd=tmp_path, check=True)

    needed = symbols("--undefined-only", tmp_path / "all.o")
    shipped = symbols("--dynamic", "--defined-only", WHEEL / "lib/libexecutorch_kernels_optimized.so")
    # That library leaves out the portable kernels that it has faster ones for.
    shipped_names = {symbol.partition("(")[0] for symbol in shipped}
    comparable = {symbol for symbol in needed if symbol.partition("(")[0] in shipped_names}
    assert len(comparable) > 180
    assert comparable <= shipped
