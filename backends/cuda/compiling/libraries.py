"""Compiles a computation to a shared library for each target, or takes the libraries from the cache."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache

from ptekit.backends.cuda.compiling import device_code, host, symbols
from ptekit.backends.cuda.compiling.cache import cached
from ptekit.backends.cuda.compiling.library_source import library_source, used_weights
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.inductor.codegen import runtime_calls
from ptekit.backends.cuda.inductor.traffic import least_bytes
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.scheduling.schedules import Schedule, plain_schedule, schedules_of
from ptekit.backends.cuda.targets import Target
from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.compilers import compiler_version, host_compiler
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.verdict import Refusal


def compile_libraries(computation: Computation, options: CudaOptions) -> dict[Target, bytes]:
    schedules = schedules_of(computation)
    key = (
        [schedule.key() for schedule in schedules],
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
            return _compile(computation, schedules, options, group, interface())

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
    computation: Computation,
    schedules: Sequence[Schedule],
    options: CudaOptions,
    targets: tuple[Target, ...],
    interface: Future[bytes],
) -> dict[Target, bytes]:
    label = " and ".join(map(str, targets))
    oldest = targets[0]
    try:
        code = device_code.generate(schedules, options, targets)
    except Refusal as refusal:
        # The verdicts vouch for the whole graph alone. A model may not even be defined for a single row.
        if sum(len(schedule.steps) for schedule in schedules) > 1:
            return _compile(computation, [plain_schedule(computation)], options, targets, interface)
        raise PtekitError(f"cannot compile a partition for {label}: {refusal}") from refusal
    source = library_source(computation, schedules, code.parts, code.kernels[oldest])
    fallbacks = sorted(filter(symbols.is_kernel, runtime_calls(source)))
    if fallbacks and not oldest.has_runtime_kernels:
        raise PtekitError(
            f"the library for {label} calls {fallbacks[0]}, which the runtime has only from sm_80 on"
        )

    objects = {"model.o": host.model_object(source), "interface.o": interface.result()}
    moved_bytes, *token_bytes = (
        sum(code.parts[step.fingerprint].moved_bytes for step in schedule.steps) for schedule in schedules
    )
    libraries = {}
    for target in targets:
        manifest = Manifest(
            kernels=code.kernels[target],
            weights=used_weights(schedules, code.parts),
            fallbacks=fallbacks,
            problems=code.tile_choices,
            moved_bytes=moved_bytes,
            token_bytes=sum(token_bytes),
            least_token_bytes=least_bytes(computation) if token_bytes else 0,
        )
        libraries[target] = host.link(objects, code.images[target], manifest)
    if missing := symbols.missing(libraries[oldest]):
        raise PtekitError(
            f"the library for {label} calls {', '.join(missing)}, which ExecuTorch's runtime lacks"
        )
    return libraries
