"""Generates and compiles a computation's kernels, and retries with other tiles until the kernels fit."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ptekit.backends.cuda.compiling.kernel_module import load_kernel_module
from ptekit.backends.cuda.compiling.patches import ptxas_supervised
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.inductor.codegen import KernelSource, Wrapper, generate_wrapper
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.manifest import KernelInfo
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.selection import TileChoice, TileSelector
from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.verdict import Refusal

if TYPE_CHECKING:
    from ptekit.backends.cuda.compiling.cubin import CompiledKernel


@dataclass(frozen=True)
class GeneratedCode:
    """One wrapper, and its kernels as compiled for each target."""

    wrapper: Wrapper
    kernels: dict[Target, list[KernelInfo]]
    # Each kernel's fat binary, by the symbol that the wrapper refers to.
    images: dict[Target, dict[str, bytes]]
    tile_choices: list[TileChoice]


class _Retile(BaseException):
    """Restarts Inductor after a tile was rejected, since tiles are part of the code that it generates."""


def generate(computation: Computation, options: CudaOptions, targets: Sequence[Target]) -> GeneratedCode:
    """Generates one wrapper and one source of each kernel, and compiles the kernels for all `targets`."""
    tightest = min(targets, key=lambda target: target.shared_memory_budget)
    selector = TileSelector(tightest, options.tuning.choices if options.tuning else ())
    compiler = _KernelCompiler(targets, selector)
    while True:
        try:
            wrapper = generate_wrapper(computation, options, tightest, selector, compiler.compile)
            break
        except _Retile:
            continue

    launches = wrapper.launches()
    launches_by_problem = Counter[int | None]()
    for kernel in compiler.kernels:
        launches_by_problem[kernel.problem_id] += launches[kernel.name]
    kernels = {}
    images = {}
    for target in targets:
        builds = [kernel.builds[target] for kernel in compiler.kernels]
        kernels[target] = [replace(build.info, launches=launches[build.info.name]) for build in builds]
        images[target] = {build.info.symbol: build.image for build in builds}
    return GeneratedCode(wrapper, kernels, images, selector.choices(launches_by_problem))


class _KernelCompiler:
    """Compiles the kernels of each run of Inductor. A kernel that a rerun leaves unchanged is reused."""

    def __init__(self, targets: Sequence[Target], selector: TileSelector) -> None:
        self._targets = targets
        self._selector = selector
        self._by_source: dict[str, CompiledKernel] = {}
        # The kernels of the latest run.
        self.kernels: list[CompiledKernel] = []

    def compile(self, sources: list[KernelSource]) -> dict[str, dict[str, Any]]:
        """Returns each kernel's launch parameters by name, or raises _Retile to have other tiles tried."""
        self._compile_new(sources)
        self.kernels = [self._by_source[kernel.source] for kernel in sources]
        if self._reject_unsuited_tiles():
            raise _Retile
        for kernel in self.kernels:
            if kernel.too_large_for:
                raise Refusal(f"{kernel.name} does not fit the shared memory of {kernel.too_large_for[0]}")
        return {kernel.name: kernel.launch_parameters for kernel in self.kernels}

    def _compile_new(self, sources: list[KernelSource]) -> None:
        from ptekit.backends.cuda.compiling.cubin import compile_kernel

        jobs = {}
        # Triton and ptxas work without the GIL, so threads run them in parallel.
        with ptxas_supervised(), workers(len(os.sched_getaffinity(0))) as pool:
            for name, function, source in sources:
                if source not in self._by_source and source not in jobs:
                    autotuner = getattr(load_kernel_module(name, source), function)
                    jobs[source] = pool.submit(compile_kernel, name, source, autotuner, self._targets)
        self._by_source |= {source: job.result() for source, job in jobs.items()}

    def _reject_unsuited_tiles(self) -> bool:
        """Moves each problem whose kernel is too large or spills to its next tile. Says if any moved."""
        unsuited = set()
        for kernel in self.kernels:
            if kernel.problem_id is None:
                continue
            # A tuned tile may spill, since it was measured to be the fastest.
            may_spill = self._selector.is_tuned(kernel.problem_id)
            if kernel.too_large_for or (kernel.spilled_bytes and not may_spill):
                unsuited.add(kernel.problem_id)
        has_moved = False
        for problem_id in unsuited:
            has_moved |= self._selector.reject(problem_id)
        return has_moved
