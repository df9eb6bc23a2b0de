"""Compiles a computation to a shared library for each target, or takes the libraries from the cache."""

from concurrent.futures import Future
from functools import cache

from ptekit.backends.cuda.compiling import device_code, host, symbols
from ptekit.backends.cuda.compiling.cache import cached
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.inductor.codegen import runtime_calls
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.targets import Target
from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.compilers import compiler_version, host_compiler
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.verdict import Refusal


def compile_libraries(computation: Computation, options: CudaOptions) -> dict[Target, bytes]:
    key = (
        computation.fingerprint(),
        options.triton_kernel_mode,
        options.tf32,
        options.tuning.digest if options.tuning and options.tuning.choices else None,
        compiler_version(host_compiler()),
    )
    with workers(1) as background:

        @cache
        def interface() -> Future[bytes]:
            # g++ builds it while Inductor runs, and only if the cache lacks a library.
            return background.submit(host.interface_object)

        @cache
        def compile_group(group: tuple[Target, ...]) -> dict[Target, bytes]:
            return _compile(computation, options, group, interface())

        def library(target: Target) -> bytes:
            group = _group_of(target, options)
            return cached("library", (key, group, target), lambda: compile_group(group)[target])

        return {target: library(target) for target in options.targets}


def _group_of(target: Target, options: CudaOptions) -> tuple[Target, ...]:
    """Returns the targets that can share `target`'s run of Inductor and g++, which take most of the time."""
    if options.tuning and options.tuning.choices:
        return (target,)
    return tuple(other for other in options.targets if other.is_ampere_or_later == target.is_ampere_or_later)


def _compile(
    computation: Computation, options: CudaOptions, targets: tuple[Target, ...], interface: Future[bytes]
) -> dict[Target, bytes]:
    label = " and ".join(map(str, targets))
    oldest = targets[0]
    try:
        code = device_code.generate(computation, options, targets)
    except Refusal as refusal:
        raise PtekitError(f"cannot compile a partition for {label}: {refusal}") from refusal
    fallbacks = sorted(filter(symbols.is_kernel, runtime_calls(code.wrapper.source)))
    if fallbacks and not oldest.has_runtime_kernels:
        raise PtekitError(
            f"the library for {label} calls {fallbacks[0]}, which the runtime has only from sm_80 on"
        )

    model = host.model_object(code.wrapper.source, code.kernels[oldest])
    objects = {"model.o": model, "interface.o": interface.result()}
    libraries = {}
    for target in targets:
        manifest = Manifest(
            kernels=code.kernels[target],
            weights=code.wrapper.weights,
            fallbacks=fallbacks,
            problems=code.tile_choices,
            moved_bytes=code.wrapper.moved_bytes,
        )
        libraries[target] = host.link(objects, code.images[target], manifest)
    if missing := symbols.missing(libraries[oldest]):
        raise PtekitError(
            f"the library for {label} calls {', '.join(missing)}, which ExecuTorch's runtime lacks"
        )
    return libraries
