"""Every override of PyTorch's and Triton's internals. Together they let Inductor compile with no GPU."""

import functools
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ptekit.backends.cuda.shapes import GPU
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tiles import MULTIPROCESSORS
from ptekit.backends.cuda.toolchain import run
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.forking import ProcessLock
from ptekit.exir_ext.scratch import ScratchFolder

# The releases whose source these overrides were read against.
RELEASES = {"torch": "2.15.", "triton": "3.9."}
# Modules that remember answers about the GPU, which must neither come from nor outlive a declared one.
_MEMOIZING = (
    "torch.utils._triton",
    "torch._inductor.utils",
    "torch._inductor.codegen.cuda.cuda_env",
    "torch._inductor.runtime.hints",
)
# The overrides hold for the whole process.
_ONE_AT_A_TIME = ProcessLock()
# What ptxas last printed for this thread.
PTXAS_REPORT: ContextVar[str] = ContextVar("ptxas_report")


@contextmanager
def declared_gpu(target: Target, *, tf32: bool, on_kernels: Callable[[Any], None]) -> Iterator[None]:
    """Inductor sees `target` as its GPU. Where it would time its kernels, it calls `on_kernels`."""
    for package, release in RELEASES.items():
        if not version(package).startswith(release):
            raise _moved(f"{package} {version(package)} is installed")
    with _ONE_AT_A_TIME, ExitStack() as stack:
        # Inductor and Triton both write to the environment, and Inductor leaves files behind.
        scratch = stack.enter_context(ScratchFolder())
        stack.enter_context(mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(scratch)))
        for name, replacement in (_overrides(target, on_kernels) | _around_ptxas(scratch)).items():
            stack.enter_context(override(name, replacement))
        stack.enter_context(_default_settings(tf32))
        _forget_the_gpu()
        stack.callback(_forget_the_gpu)
        yield


@contextmanager
def override(name: str, replacement: Any) -> Iterator[None]:
    """`name` is `module:attribute`, or `module:Class.attribute`."""
    module, _, path = name.partition(":")
    inner, _, attribute = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{inner}")
        getattr(owner, attribute)
    except (AttributeError, ImportError) as error:
        raise _moved(f"there is no {name}") from error
    with mock.patch.object(owner, attribute, replacement):
        yield


class Generated(BaseException):
    """Carries Inductor's output past its handlers, before it builds a library for this machine."""


def _overrides(target: Target, on_kernels: Callable[[Any], None]) -> dict[str, Any]:
    from triton.backends.compiler import GPUTarget

    def answer(value: Any) -> Any:
        return staticmethod(lambda *_, **__: value)

    def stop(graph: Any, wrapper: str, *_: Any, **__: Any) -> None:
        raise Generated(graph, wrapper)

    fusing = "torch._inductor.scheduler:Scheduler.check_prologue_fusion_heuristics_fusable"
    is_worth_fusing = pkgutil.resolve_name(fusing)

    def fuses_decoding(scheduler: Any, prologue: Any, *rest: Any) -> bool:
        reads = {read.name for read in prologue.read_writes.reads}
        weights = pkgutil.resolve_name("torch._inductor.virtualized:V").graph.constants
        is_small = any(weights[name].element_size() <= 2 for name in reads & weights.keys())
        return (is_small and reads <= weights.keys()) or is_worth_fusing(scheduler, prologue, *rest)

    properties = SimpleNamespace(
        name=f"declared {target}",
        major=target.sm // 10,
        minor=target.sm % 10,
        multi_processor_count=MULTIPROCESSORS,
        regs_per_multiprocessor=64 << 10,
        max_threads_per_multi_processor=target.threads_per_multiprocessor,
        max_threads_per_block=1024,
        warp_size=32,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=target.shared_memory_budget,
        gcnArchName="",
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", target.sm, 32),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: GPU,
    )
    interface = "torch._dynamo.device_interface:CudaInterface"
    return {
        # Each of these would ask the driver.
        "torch.cuda:get_device_properties": lambda *_, **__: properties,
        f"{interface}.get_device_properties": answer(properties),
        f"{interface}.Worker.get_device_properties": answer(properties),
        f"{interface}.is_bf16_supported": answer(target.has_bfloat16),
        "triton.runtime:driver._active": driver,
        "torch._inductor.runtime.triton_helpers:set_driver_to_gpu": lambda: None,
        # Otherwise Inductor reports that Triton is missing.
        f"{interface}.is_available": answer(True),
        # On a machine that has a GPU, its presence would reach the output.
        "torch.cuda:is_available": lambda: False,
        # It hashes all of Triton's files, for a cache that is not used here.
        "torch.utils._triton:triton_hash_with_backend": lambda: "",
        # It compares addresses, which fake tensors lack.
        "torch._inductor.graph:is_same_tensor": lambda left, right: left is right,
        # It would run the host compiler on probes of this machine's vector instructions.
        "torch._inductor.cpu_vec_isa:valid_vec_isa_list": list,
        # Inductor can use a load outside the reduction loop that defines it (pytorch/pytorch#193988).
        "torch._inductor.codegen.triton:IndexingOptions.has_rmask": lambda _: True,
        # In 16 bits it would decode a small weight into memory, and not in the product that reads it.
        fusing: fuses_decoding,
        # It would compile a kernel of ours twice for each launch, only to learn what that writes.
        "torch._higher_order_ops.triton_kernel_wrap:identify_accessed_tensors": _accesses,
        # It would load the kernels and time them.
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_and_run_autotune_block": (
            lambda wrapper: on_kernels(wrapper)
        ),
        # It needs a CUDA toolkit, and builds for this machine's processor.
        "torch._inductor.codecache:AotCodeCompiler.compile": staticmethod(stop),
    }


def _accesses(kernel: Any, arguments: dict[str, Any], _: Any) -> Any:
    """Our kernels write just the tensors whose names start with `Out`, and read the others."""
    from torch._higher_order_ops.triton_kernel_wrap import TensorAccesses
    from torch._inductor.dependencies import ReadWrites, StarDep
    from torch._inductor.ir import TensorBox
    from torch.utils._ordered_set import OrderedSet

    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor | TensorBox)]
    reads: Any = OrderedSet(StarDep(name) for name in names if not name.startswith("Out"))
    writes: Any = OrderedSet(StarDep(name) for name in names if name.startswith("Out"))
    return TensorAccesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)


def _around_ptxas(scratch: Path) -> dict[str, Any]:
    """Triton chooses the flags. It would drop the report, and leave ptxas running after an interrupt."""
    module = "triton.backends.nvidia.compiler"
    return {
        f"{module}:subprocess": SimpleNamespace(
            **vars(subprocess) | {"run": lambda command, **_: PTXAS_REPORT.set(run(*command))}
        ),
        f"{module}:tempfile": SimpleNamespace(
            NamedTemporaryFile=functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
        ),
    }


@contextmanager
def _default_settings(tf32: bool) -> Iterator[None]:
    """What the caller has set for `torch.compile` must not change the file."""
    from torch._inductor import config
    from triton import knobs

    entries: Any = config._config  # type: ignore[attr-defined]
    defaults = {
        name: entry.default for name, entry in entries.items() if not (entry.alias or entry.deprecated)
    }
    changed = {name: value for name, value in defaults.items() if getattr(config, name) != value}
    with ExitStack() as stack:
        stack.enter_context(config.patch(changed))
        # Templates read TF32 from the flags of cuBLAS and cuDNN.
        flags: Any
        for flags in (torch.backends.cuda.matmul, torch.backends.cudnn):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "tf32" if tf32 else "ieee"
        # The other routes are kernels of libtorch, which the runtime lacks.
        stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        # Line tables hold paths.
        stack.enter_context(knobs.compilation.scope())
        knobs.compilation.disable_line_info = True
        # Triton warns that this default will change.
        stack.enter_context(knobs.language.scope())
        knobs.language.default_fp_fusion = True
        yield


def _forget_the_gpu() -> None:
    for module in filter(None, map(sys.modules.get, _MEMOIZING)):
        for value in vars(module).values():
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == module.__name__:
                value.cache_clear()
    pkgutil.resolve_name("torch._inductor.runtime.hints:DeviceProperties.create").cache_clear()


def _moved(finding: str) -> PtekitError:
    wanted = " and ".join(f"{package} {release}x" for package, release in RELEASES.items())
    return PtekitError(f"the CUDA backend overrides internals of {wanted}, but {finding}")
