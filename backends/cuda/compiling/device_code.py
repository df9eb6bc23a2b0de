"""Generates and compiles a library's kernels, and retries with other tiles until the kernels fit."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from ptekit.backends.cuda.compiling.kernel_module import load_kernel_module
from ptekit.backends.cuda.compiling.patches import ptxas_supervised
from ptekit.backends.cuda.inductor.codegen import KernelSource, Wrapper, generate_wrapper
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.manifest import KernelInfo
from ptekit.backends.cuda.scheduling.schedules import Schedule
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.selection import TileChoice, TileSelector
from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.verdict import Refusal

if TYPE_CHECKING:
    from ptekit.backends.cuda.compiling.cubin import CompiledKernel


@dataclass(frozen=True)
class GeneratedCode:
    """A wrapper for each distinct part, and the parts' kernels as compiled for each target."""

    # These are keyed by the steps' fingerprints.
    parts: dict[str, Wrapper]
    kernels: dict[Target, list[KernelInfo]]
    # Each kernel's fat binary, by the symbol that the wrappers refer to.
    images: dict[Target, dict[str, bytes]]
    tile_choices: list[TileChoice]


class _Retile(BaseException):
    """Restarts Inductor after a tile was rejected, since tiles are part of the code that it generates."""


def generate(schedules: Sequence[Schedule], options: CudaOptions, targets: Sequence[Target]) -> GeneratedCode:
    """Generates one wrapper of each part and one source of each kernel, and compiles those for `targets`."""
    tightest = min(targets, key=lambda target: target.shared_memory_budget)
    selector = TileSelector(tightest, options.tuning.choices if options.tuning else ())
    compiler = _KernelCompiler(targets, selector)
    parts: dict[str, Wrapper] = {}
    used: dict[str, CompiledKernel] = {}
    for step in (step for schedule in schedules for step in schedule.steps):
        while step.fingerprint not in parts:
            with suppress(_Retile):
                wrapper = generate_wrapper(step.part, options, tightest, selector, compiler.compile)
                new_names = {name: kernel.name for name, kernel in compiler.kernels.items()}
                parts[step.fingerprint] = wrapper.with_kernels_renamed(new_names)
                used |= {kernel.name: kernel for kernel in compiler.kernels.values()}

    general, *for_a_token = (_launches(schedule, parts) for schedule in schedules)
    token_launches = sum(for_a_token, Counter[str]())
    launches_by_problem = Counter[int | None]()
    for name, kernel in used.items():
        launches_by_problem[kernel.problem_id] += general[name] + token_launches[name]
    kernels = {}
    images = {}
    for target in targets:
        builds = {name: kernel.builds[target] for name, kernel in used.items()}
        kernels[target] = [
            replace(build.info, launches=general[name], token_launches=token_launches[name])
            for name, build in builds.items()
        ]
        images[target] = {build.info.symbol: build.image for build in builds.values()}
    return GeneratedCode(parts, kernels, images, selector.choices(launches_by_problem))


def _launches(schedule: Schedule, parts: Mapping[str, Wrapper]) -> Counter[str]:
    return sum((parts[step.fingerprint].launches for step in schedule.steps), Counter[str]())


class _KernelCompiler:
    """Compiles the kernels of each run of Inductor. A kernel that an earlier run had too is reused."""

    def __init__(self, targets: Sequence[Target], selector: TileSelector) -> None:
        self._targets = targets
        self._selector = selector
        # These are keyed by their source without their name. Each has a name of its own.
        self._compiled: dict[str, CompiledKernel] = {}
        self._names: set[str] = set()
        # The kernels of the latest run, by Inductor's names for them.
        self.kernels: dict[str, CompiledKernel] = {}

    def compile(self, sources: list[KernelSource]) -> dict[str, dict[str, Any]]:
        """Returns each kernel's launch parameters by name, or raises _Retile to have other tiles tried."""
        self._compile_new(sources)
        self.kernels = {kernel.name: self._compiled[kernel.unnamed_source] for kernel in sources}
        if self._reject_unsuited_tiles():
            raise _Retile
        for kernel in self.kernels.values():
            if kernel.too_large_for:
                raise Refusal(f"{kernel.name} does not fit the shared memory of {kernel.too_large_for[0]}")
        return {name: kernel.launch_parameters for name, kernel in self.kernels.items()}

    def _compile_new(self, sources: list[KernelSource]) -> None:
        from ptekit.backends.cuda.compiling.cubin import compile_kernel

        jobs = {}
        # Triton and ptxas work without the GIL, so threads run them in parallel.
        with ptxas_supervised(), workers(len(os.sched_getaffinity(0))) as pool:
            for kernel in sources:
                key = kernel.unnamed_source
                if key not in self._compiled and key not in jobs:
                    name = self._unused_name(kernel.name)
                    autotuner = getattr(load_kernel_module(name, kernel.source), kernel.function)
                    jobs[key] = pool.submit(compile_kernel, name, kernel.source, autotuner, self._targets)
        self._compiled |= {key: job.result() for key, job in jobs.items()}

    def _unused_name(self, wanted: str) -> str:
        """Returns a name for a new kernel. Each run of Inductor numbers its own from 0."""
        candidates = chain([wanted], (f"{wanted}_{number}" for number in count(1)))
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        return name

    def _reject_unsuited_tiles(self) -> bool:
        """Moves each problem whose kernel is too large or spills to its next tile. Says if any moved."""
        unsuited = set()
        for kernel in self.kernels.values():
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
