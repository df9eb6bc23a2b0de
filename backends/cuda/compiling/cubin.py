"""Compiles one of Inductor's Triton kernels to machine code, for GPUs that this machine need not have."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
from torch._inductor.runtime.triton_heuristics import config_to_dict
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import sm_arch_from_capability
from triton.compiler.compiler import ASTSource, make_backend

from ptekit.backends.cuda.compiling.patches import PTXAS_OPTIONS, PTXAS_REPORT
from ptekit.backends.cuda.payload.manifest import KernelInfo
from ptekit.backends.cuda.targets import WARP_SIZE, Target
from ptekit.backends.cuda.tuning.selection import PROBLEM_ID
from ptekit.exir_ext.child_processes import raise_if_cancelled
from ptekit.exir_ext.compilers import run
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.verdict import require
from ptekit.exir_ext.wheel import wheel_file


@dataclass(frozen=True)
class Build:
    """A kernel compiled for one target."""

    info: KernelInfo
    # A fat binary with the cubin, and with the PTX if later GPUs can use it.
    image: bytes
    # Inductor needs these to generate the launch.
    launch_parameters: dict[str, Any]


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's builds for several targets. They are launched alike, but for the shared memory's size."""

    builds: dict[Target, Build]

    @property
    def name(self) -> str:
        return self._any_build.info.name

    @property
    def problem_id(self) -> int | None:
        return self._any_build.info.problem_id

    @property
    def launch_parameters(self) -> dict[str, Any]:
        return self._any_build.launch_parameters

    @property
    def too_large_for(self) -> list[Target]:
        """Lists the targets whose shared memory the kernel exceeds."""
        return [
            target
            for target, build in self.builds.items()
            if build.info.shared_bytes > target.shared_memory_budget
        ]

    @property
    def spilled_bytes(self) -> int:
        return max(build.info.spilled_bytes for build in self.builds.values())

    @property
    def _any_build(self) -> Build:
        return next(iter(self.builds.values()))


def compile_kernel(name: str, source: str, autotuner: Any, targets: Sequence[Target]) -> CompiledKernel:
    """Compiles with the autotuner's first configuration that fits every target without spilling.

    If there is no such configuration, it takes the one that fits and spills least.
    """
    attempts = []
    for config in autotuner.configs:
        attempt = CompiledKernel(
            {target: _build(name, source, autotuner, config, target) for target in targets}
        )
        attempts.append(attempt)
        if not attempt.too_large_for and not attempt.spilled_bytes:
            break
    best = min(attempts, key=lambda attempt: (bool(attempt.too_large_for), attempt.spilled_bytes))
    for target, build in best.builds.items():
        is_launched_alike = build.launch_parameters == best.launch_parameters
        require(is_launched_alike, f"{name} needs other scratch memory on {target}")
    return best


def _build(name: str, source: str, autotuner: Any, config: triton.Config, target: Target) -> Build:
    compile_meta = autotuner._create_compile_meta(config)
    types = compile_meta["signature"]
    constants = compile_meta["constants"]
    attributes = compile_meta["configs"][0]
    function = ASTSource(autotuner.fn, types, constants, attributes)
    options = autotuner._create_compile_options(config, compile_meta)
    ptx, cubin, metadata = _run_triton(function, options, target)
    report = PTXAS_REPORT.get()

    arg_names = autotuner.fn.arg_names
    parameters = {arg: types[arg] for arg in arg_names if types.get(arg, "constexpr") != "constexpr"}
    # A template has its constants in Inductor's metadata, and a ptekit kernel has them as arguments.
    all_constants = autotuner.inductor_meta.get("config_args", {}) | constants
    info = KernelInfo(
        name=name,
        source=source,
        function=autotuner.fn.__name__,
        parameters=parameters,
        constants={arg: constants.get(arg) for arg in arg_names if arg not in parameters},
        warps=metadata["num_warps"],
        shared_bytes=metadata["shared"],
        registers=max(map(int, re.findall(r"Used (\d+) registers", report))),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
        divisors={
            arg_names[index]: value
            for (index,), pairs in attributes.items()
            for attribute, value in pairs
            if attribute == "tt.divisibility" and arg_names[index] in parameters
        },
        problem_id=all_constants.get(PROBLEM_ID),
    )
    return Build(
        info=info,
        image=_fat_binary(ptx, cubin, target, PTXAS_OPTIONS.get()),
        launch_parameters=_launch_parameters(info, autotuner, config, metadata),
    )


def _launch_parameters(
    info: KernelInfo, autotuner: Any, config: triton.Config, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Returns the entry that Inductor's autotuning would have left in `CudaKernelParamCache`."""
    arg_names = autotuner.fn.arg_names
    compile_time_args = {*config_to_dict(config), *(arg_names[index] for index in autotuner.fn.constexprs)}
    run_time_args = [arg for arg in arg_names if arg not in compile_time_args]
    return {
        "mangled_name": metadata["name"],
        "num_warps": info.warps,
        "shared_mem": info.shared_bytes_symbol,
        "config": config_to_dict(config),
        "inductor_meta": autotuner.inductor_meta,
        "triton_meta": autotuner.triton_meta,
        "def_args": run_time_args + autotuner.inductor_meta.get("extra_launcher_args", []),
        "call_args": list(info.parameters),
        "global_scratch": metadata["global_scratch_size"],
        "profile_scratch": metadata["profile_scratch_size"],
        "cubin_path": f"{info.name}.fatbin",
    }


def _run_triton(
    function: ASTSource, settings: dict[str, Any], target: Target
) -> tuple[str, bytes, dict[str, Any]]:
    """Returns a kernel's PTX, cubin and metadata.

    It runs the stages of `triton.compile` without Triton's cache, whose key alone takes a second to compute.
    """
    gpu = GPUTarget("cuda", target.sm, WARP_SIZE)
    backend = make_backend(gpu)
    context = ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen_functions = backend.get_codegen_implementation(options)
    code = function.make_ir(gpu, options, codegen_functions, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, function.language)
    metadata = {"target": gpu, **vars(options)}
    for stage in ("ttir", "ttgir", "llir", "ptx"):
        raise_if_cancelled()
        code = stages[stage](code, metadata)
    return code, stages["cubin"](code, metadata), metadata


def _fat_binary(ptx: str, cubin: bytes, target: Target, ptxas_options: list[str]) -> bytes:
    """Packs a kernel. A driver compiles the PTX with the same options, which avoid faults of ptxas."""
    architecture = sm_arch_from_capability(target.sm).removeprefix("sm_")
    images = [("elf", "kernel.cubin", cubin)]
    if target.has_portable_ptx:
        images.append(("ptx", "kernel.ptx", ptx.encode()))
    with ScratchFolder() as folder:
        flags = [f"--cmdline={' '.join(ptxas_options)}"]
        for kind, file, contents in images:
            (folder / file).write_bytes(contents)
            flags.append(f"--image3=kind={kind},sm={architecture},file={file}")
        fatbinary = wheel_file("nvidia-cuda-nvcc", "nvidia/cu13/bin/fatbinary")
        run(fatbinary, "--64", "--create=kernel.fatbin", *flags, cwd=folder)
        return (folder / "kernel.fatbin").read_bytes()
