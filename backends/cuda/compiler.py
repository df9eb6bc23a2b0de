"""From a computation to a library for each target, through the cache."""

import re
from concurrent.futures import Future
from functools import cache

from ptekit.backends.cuda import host, inductor, symbols
from ptekit.backends.cuda.cache import cached
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.library import Manifest
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.toolchain import compiler_version, host_compiler
from ptekit.exir_ext.children import workers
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
        compiled = cache(lambda group: _compile(computation, options, group, interface()))

        def library(target: Target) -> bytes:
            group = _compiled_with(target, options)
            return cached("library", (facts, group, target), lambda: compiled(group)[target])

        return {target: library(target) for target in options.targets}


def _compiled_with(target: Target, options: CudaOptions) -> tuple[Target, ...]:
    """Inductor and g++ take most of the time, so they run once for the targets whose rules agree."""
    if options.tuning and options.tuning.choices:
        return (target,)
    return tuple(each for each in options.targets if each.has_bfloat16 == target.has_bfloat16)


def _compile(
    computation: Computation, options: CudaOptions, targets: tuple[Target, ...], interface: Future[bytes]
) -> dict[Target, bytes]:
    label = " and ".join(map(str, targets))
    try:
        code = inductor.generate(computation, options, targets)
    except Refusal as refusal:
        raise PtekitError(f"cannot compile a partition for {label}: {refusal}") from refusal
    fallbacks = sorted(filter(symbols.is_kernel, set(re.findall(r"\b(aoti_torch_\w+)\(", code.wrapper))))
    if fallbacks and not targets[0].has_runtime_kernels:
        raise PtekitError(
            f"the library for {label} calls {fallbacks[0]}, which the runtime has only from sm_80 on"
        )
    model = host.model_object(code.wrapper, [kernel for kernel, _ in code.kernels[targets[0]]])
    libraries = {
        target: host.link(
            {"model.o": model, "interface.o": interface.result()},
            {kernel.symbol: image for kernel, image in own},
            Manifest([kernel for kernel, _ in own], code.weights, fallbacks, code.problems, code.moved_bytes),
        )
        for target, own in code.kernels.items()
    }
    if absent := symbols.missing(libraries[targets[0]]):
        raise PtekitError(
            f"the library for {label} calls {', '.join(absent)}, which ExecuTorch's runtime lacks"
        )
    return libraries
