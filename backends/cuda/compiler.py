"""From a computation to a library for each target, through the cache."""

import re
from concurrent.futures import Future
from functools import cache

from ptekit.backends.cuda import host, inductor, symbols
from ptekit.backends.cuda.cache import cached
from ptekit.backends.cuda.children import workers
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.library import Manifest
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.toolchain import compiler_version, host_compiler
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.verdict import Refusal


def compile_libraries(computation: Computation, options: CudaOptions) -> dict[Target, bytes]:
    facts = (
        computation.fingerprint(),
        options.triton_kernel_mode,
        options.tf32,
        options.tuning.digest if options.tuning and options.tuning.choices else None,
        compiler_version(host_compiler()),
    )
    with workers(1) as background:
        # g++ works on it while Inductor runs, but only if something has to be compiled.
        interface = cache(lambda: background.submit(host.interface_object))

        def library(target: Target) -> bytes:
            return cached(
                "library", (facts, target), lambda: _compile(computation, options, target, interface())
            )

        return {target: library(target) for target in options.targets}


def _compile(
    computation: Computation, options: CudaOptions, target: Target, interface: Future[bytes]
) -> bytes:
    try:
        code = inductor.generate(computation, options, target)
    except Refusal as refusal:
        raise PtekitError(f"cannot compile a partition for {target}: {refusal}") from refusal
    fallbacks = sorted(filter(symbols.is_kernel, set(re.findall(r"\b(aoti_torch_\w+)\(", code.wrapper))))
    if fallbacks and not target.has_runtime_kernels:
        raise PtekitError(
            f"the library for {target} calls {fallbacks[0]}, which the runtime has only from sm_80 on"
        )
    library = host.link(
        {"model.o": host.model_object(code.wrapper), "interface.o": interface.result()},
        {each.kernel.symbol: each.image for each in code.kernels},
        Manifest(
            [each.kernel for each in code.kernels], code.weights, fallbacks, code.problems, code.moved_bytes
        ),
    )
    if absent := symbols.missing(library):
        raise PtekitError(
            f"the library for {target} calls {', '.join(absent)}, which ExecuTorch's runtime lacks"
        )
    return library
