"""Compiles one of Inductor's Triton kernels to machine code, for a GPU that need not be there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor.runtime.triton_heuristics import config_to_dict
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import sm_arch_from_capability
from triton.compiler.compiler import ASTSource, make_backend

from ptekit.backends.cuda.library import Kernel
from ptekit.backends.cuda.seams import PTXAS_REPORT
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tiles import PROBLEM_ID
from ptekit.backends.cuda.toolchain import run, wheel_file
from ptekit.exir_ext.children import check_still_wanted
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.verdict import require


@dataclass(frozen=True)
class Build:
    """For one target."""

    kernel: Kernel
    # A fat binary: the cubin, and the PTX if later GPUs can use it.
    image: bytes
    # What Inductor needs in order to write the launch.
    launch: dict[str, Any]
    # The tiled problem that it solves, if any.
    problem: int | None


@dataclass(frozen=True)
class CompiledKernel:
    """Its builds have one launch, and differ only in how much shared memory they ask for."""

    builds: dict[Target, Build]

    @property
    def first(self) -> Build:
        return next(iter(self.builds.values()))

    @property
    def too_large_for(self) -> list[Target]:
        return [
            target
            for target, each in self.builds.items()
            if each.kernel.shared_bytes > target.shared_memory_budget
        ]

    @property
    def spilled_bytes(self) -> int:
        return max(each.kernel.spilled_bytes for each in self.builds.values())


def compile_kernel(name: str, source: str, tuner: Any, targets: Sequence[Target]) -> CompiledKernel:
    """With the first of Inductor's configurations that fits all and does not spill, or else the best."""
    attempts = []
    for config in tuner.configs:
        attempts.append(
            CompiledKernel({each: _compile(name, source, tuner, config, each) for each in targets})
        )
        if not (attempts[-1].too_large_for or attempts[-1].spilled_bytes):
            break
    best = min(attempts, key=lambda attempt: (bool(attempt.too_large_for), attempt.spilled_bytes))
    for target, build in best.builds.items():
        require(build.launch == best.first.launch, f"{name} needs other scratch memory on {target}")
    return best


def _compile(name: str, source: str, tuner: Any, config: Any, target: Target) -> Build:
    meta = tuner._create_compile_meta(config)
    signature, constants, names = meta["signature"], meta["constants"], tuner.fn.arg_names
    function = ASTSource(tuner.fn, signature, constants, meta["configs"][0])
    ptx, cubin, facts = _through_triton(function, tuner._create_compile_options(config, meta), target)
    image, report = _fat_binary(ptx, cubin, target), PTXAS_REPORT.get()

    parameters = {arg: signature[arg] for arg in names if signature.get(arg, "constexpr") != "constexpr"}
    kernel = Kernel(
        name=name,
        source=source,
        function=tuner.fn.__name__,
        parameters=parameters,
        constants={arg: constants.get(arg) for arg in names if arg not in parameters},
        warps=facts["num_warps"],
        shared_bytes=facts["shared"],
        registers=max(map(int, re.findall(r"Used (\d+) registers", report))),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
    )
    fixed = {*config_to_dict(config), *(names[index] for index in tuner.fn.constexprs)}
    launch = {
        "mangled_name": facts["name"],
        "num_warps": kernel.warps,
        "shared_mem": kernel.shared_bytes_symbol,
        "config": config_to_dict(config),
        "inductor_meta": tuner.inductor_meta,
        "triton_meta": tuner.triton_meta,
        "def_args": [arg for arg in names if arg not in fixed]
        + tuner.inductor_meta.get("extra_launcher_args", []),
        "call_args": list(parameters),
        "global_scratch": facts["global_scratch_size"],
        "profile_scratch": facts["profile_scratch_size"],
        "cubin_path": f"{name}.fatbin",
    }
    problem = (tuner.inductor_meta.get("config_args", {}) | constants).get(PROBLEM_ID)
    return Build(kernel, image, launch, problem)


def _through_triton(
    function: Any, settings: dict[str, Any], target: Target
) -> tuple[str, bytes, dict[str, Any]]:
    """`triton.compile`, without the cache whose key alone takes a second. Gives the PTX and the cubin."""
    gpu = GPUTarget("cuda", target.sm, 32)
    backend, context = make_backend(gpu), ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    code = function.make_ir(gpu, options, *hooks, context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, function.language)
    facts = {"target": gpu, **vars(options)}
    for stage in ("ttir", "ttgir", "llir", "ptx"):
        check_still_wanted()
        code = stages[stage](code, facts)
    return code, stages["cubin"](code, facts), facts


def _fat_binary(ptx: str, cubin: bytes, target: Target) -> bytes:
    architecture = sm_arch_from_capability(target.sm)
    forms = {"elf": cubin} | ({"ptx": ptx.encode()} if target.has_portable_ptx else {})
    with ScratchFolder() as folder:
        files = {"elf": "kernel.cubin", "ptx": "kernel.ptx"}
        for kind, contents in forms.items():
            (folder / files[kind]).write_bytes(contents)
        images = (f"--image3=kind={kind},sm={architecture[3:]},file={files[kind]}" for kind in forms)
        fatbinary = wheel_file("nvidia-cuda-nvcc", "nvidia/cu13/bin/fatbinary")
        run(fatbinary, "--64", "--create=kernel.fatbin", *images, cwd=folder)
        return (folder / "kernel.fatbin").read_bytes()
