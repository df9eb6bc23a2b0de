"""Has AOTInductor write a computation's kernels and the host code that launches them."""

import ast
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ptekit.backends.cuda import seams
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.library import Kernel, Tiled, load_source
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tiles import Tiling
from ptekit.exir_ext.children import workers
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.tuning import BY_RULE
from ptekit.exir_ext.verdict import Refusal, require

_SETTINGS = {
    # What the runtime loads: kernels inside the library, weights outside it.
    "aot_inductor.embed_kernel_binary": True,
    "aot_inductor.link_libtorch": False,
    "aot_inductor.package_constants_in_so": False,
    # The runtime has no cuBLAS or cuDNN, so these are Triton templates, of which there must be just one.
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "TRITON",
    "max_autotune_conv_backends": "TRITON",
    "conv_1x1_as_mm": True,
    "triton.num_decompose_k_splits": 0,
    "force_layout_optimization": True,
    # Each of these would read a weight, allocate on the GPU or time something.
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "benchmark_template_fusion": False,
    "autotune_local_cache": False,
    "triton.autotune_pointwise": False,
    # Its patterns mostly lead to kernels of libtorch, and take seconds to prepare.
    "pattern_matcher": False,
    # The attention kernel is given strides as they were traced.
    "comprehensive_padding": False,
    # Round where eager rounds.
    "emulate_precision_casts": True,
    "compile_threads": 1,
}


@dataclass(frozen=True)
class GeneratedCode:
    wrapper: str
    # With their images.
    kernels: dict[Target, list[tuple[Kernel, bytes]]]
    weights: list[str]
    problems: list[Tiled]
    moved_bytes: int


class _Retile(BaseException):
    """A tile did not suit, and tiles are part of the code that Inductor has written."""


class _Planned(BaseException):
    """Carries the host code's calls, before any kernel is compiled."""


def runtime_calls(computation: Computation, options: CudaOptions, target: Target) -> set[str]:
    """The functions of the runtime that its library would call. Raises a Refusal if there can be none."""

    def stop(wrapper: Any) -> None:
        raise _Planned(wrapper.wrapper_call.getvalue())

    try:
        _run_inductor(computation, options, target, Tiling(target), stop)
    except _Planned as planned:
        return set(re.findall(r"\b(aoti_torch_\w+)\(", planned.args[0]))
    raise PtekitError("Inductor finished without reaching its kernels")


def generate(computation: Computation, options: CudaOptions, targets: Sequence[Target]) -> GeneratedCode:
    """One host code, and one source of each kernel, for all the targets."""
    target = min(targets, key=lambda each: each.shared_memory_budget)
    tiling, moved_bytes = Tiling(target, options.tuning.choices if options.tuning else ()), 0
    compiled: dict[str, Any] = {}
    kernels: list[Any] = []

    def compile_kernels(wrapper: Any) -> None:
        nonlocal moved_bytes
        from torch._inductor.codecache import CudaKernelParamCache
        from torch._inductor.virtualized import V

        from ptekit.backends.cuda.cubin import compile_kernel

        definitions = list(_definitions(wrapper.kernel_autotune_defs.getvalue()))
        # Triton and ptxas work outside Python's lock.
        with workers(len(os.sched_getaffinity(0))) as pool:
            for name, function, source in definitions:
                if source not in compiled:
                    tuner = getattr(load_source(name, source), function)
                    compiled[source] = pool.submit(compile_kernel, name, source, tuner, targets)
        kernels[:] = [compiled[source].result() for _, _, source in definitions]
        unsuited = {each.first.problem for each in kernels if _is_unsuited(each, tiling)}
        if sum(map(tiling.step_down, unsuited)):
            raise _Retile
        for each in kernels:
            for small in each.too_large_for:
                raise Refusal(f"{each.first.kernel.name} does not fit the shared memory of {small}")
            CudaKernelParamCache.cache[each.first.kernel.name] = each.first.launch
        moved_bytes = sum(map(_moved_bytes, V.graph.scheduler.nodes))

    while True:
        try:
            graph, wrapper = _run_inductor(computation, options, target, tiling, compile_kernels)
        except _Retile:
            continue
        names = [graph.dynamo_flat_name_to_original_fqn.get(name) for name in graph.constants]
        require(all(names), "Inductor made a constant of its own")
        launches = Counter(re.findall(r"^\s*call_(\w+)\(", wrapper, re.MULTILINE))
        builds = {each: [kernel.builds[each] for kernel in kernels] for each in targets}
        counted = {
            each: [
                (replace(build.kernel, launches=launches[build.kernel.name]), build.image) for build in own
            ]
            for each, own in builds.items()
        }
        return GeneratedCode(
            wrapper, counted, names, _problems(builds[target], launches, tiling), moved_bytes
        )


def _is_unsuited(kernel: Any, tiling: Tiling) -> bool:
    """A tile that was timed may spill."""
    if (problem := kernel.first.problem) is None:
        return False
    return bool(kernel.too_large_for or (kernel.spilled_bytes and tiling.form(problem) == BY_RULE))


def _moved_bytes(launch: Any) -> int:
    """Inductor's own count leaves out weights."""
    from torch._inductor.ir import UserDefinedTritonKernel
    from torch._inductor.scheduler import NopKernelSchedulerNode
    from torch._inductor.virtualized import V

    def whole(name: str) -> int:
        return V.graph.sizevars.optimization_hint(V.graph.get_numel(name)) * V.graph.get_dtype(name).itemsize

    if isinstance(launch, NopKernelSchedulerNode):
        return 0
    if isinstance(launch.node, UserDefinedTritonKernel):
        operands: Any = launch.node.inputs
        return sum(whole(name) for name in {each.get_name() for each in operands})
    touched = Counter[str]()
    for access in (*launch.read_writes.reads, *launch.read_writes.writes):
        if access.name not in V.graph.removed_buffers and (size := access.numbytes_hint()):
            touched[access.name] = min(touched[access.name] + size, whole(access.name))
    return touched.total()


def _problems(builds: list[Any], by_name: Counter[str], tiling: Tiling) -> list[Tiled]:
    launches = Counter[int]()
    for build in builds:
        launches[build.problem] += by_name[build.kernel.name]
    return [
        Tiled(problem, tiling.form(number), str(tiling.choose(problem)[1]), launches[number])
        for number, problem in enumerate(tiling.problems)
        if launches[number]
    ]


def _run_inductor(
    computation: Computation,
    options: CudaOptions,
    target: Target,
    tiling: Tiling,
    on_kernels: Callable[[Any], None],
) -> tuple[Any, str]:
    def on_checked_kernels(wrapper: Any) -> None:
        stand_ins.require_no_assumptions()
        on_kernels(wrapper)

    with seams.declared_gpu(target, tf32=options.tf32, on_kernels=on_checked_kernels), torch.no_grad():
        from torch._inductor.virtualized import V

        from ptekit.backends.cuda.choices import RuledChoices

        module, inputs, stand_ins = computation.on_gpu(options, tiling)
        try:
            with V.set_choices_handler(RuledChoices(tiling, options.tf32)):
                torch._inductor.aot_compile(module, tuple(inputs), options=dict(_SETTINGS))
        except seams.Generated as generated:
            return generated.args
        except Exception as error:
            raise _unwrapped(error) from error
    raise PtekitError("Inductor finished without writing a wrapper")


def _unwrapped(error: BaseException) -> Exception:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, PtekitError | Refusal):
            return type(cause)(*cause.args)
        error, cause = cause, cause.__cause__ or cause.__context__
    return Refusal(f"Inductor cannot compile it: {first_line(error)}")


def _definitions(code: str) -> Iterator[tuple[str, str, str]]:
    """Reads each `NAME = async_compile.triton(FUNCTION, SOURCE, ...)`."""
    for statement in ast.parse(code).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [function, source, *_])):
                yield name, ast.literal_eval(function), ast.literal_eval(source)
