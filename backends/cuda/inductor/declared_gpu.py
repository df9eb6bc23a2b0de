"""Makes Inductor and Triton see a declared target as their GPU, and leaves no trace of it afterwards."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

from ptekit.backends.cuda.computation import GPU
from ptekit.backends.cuda.inductor.patches import inductor_patched
from ptekit.backends.cuda.inductor.settings import default_settings
from ptekit.backends.cuda.targets import WARP_SIZE, Target
from ptekit.backends.cuda.tuning.tiles import MULTIPROCESSORS
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.forking import ProcessLock
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.torch_internals import device_interface, register_device_interface

# This backend was written against the internals of these releases.
RELEASES = {"torch": "2.15.", "triton": "3.9."}
# These modules memoize answers about the GPU, which must neither predate nor outlive a declared one.
_MEMOIZING_MODULES = (
    "torch.utils._triton",
    "torch._inductor.utils",
    "torch._inductor.codegen.cuda.cuda_env",
    "torch._inductor.runtime.hints",
)
# The hooks and patches hold for the whole process.
_ONE_AT_A_TIME = ProcessLock()


@contextmanager
def declared_gpu(target: Target, *, tf32: bool) -> Iterator[None]:
    """Lets Inductor compile for `target` inside the block, whatever GPU this machine has."""
    _require_known_releases()
    properties = _device_properties(target)
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(_scratch_environment())
        stack.enter_context(_device_interface(target, properties))
        stack.enter_context(_triton_driver(target))
        stack.enter_context(inductor_patched(properties))
        stack.enter_context(default_settings(tf32=tf32))
        _forget_the_gpu()
        stack.callback(_forget_the_gpu)
        yield


def _require_known_releases() -> None:
    for package, release in RELEASES.items():
        if not version(package).startswith(release):
            wanted = " and ".join(f"{name} {prefix}x" for name, prefix in RELEASES.items())
            raise PtekitError(
                f"the CUDA backend uses internals of {wanted}, but {package} {version(package)} is installed"
            )


def _device_properties(target: Target) -> SimpleNamespace:
    """Returns the fields of `torch.cuda.get_device_properties` that Inductor reads."""
    return SimpleNamespace(
        name=f"declared {target}",
        major=target.sm // 10,
        minor=target.sm % 10,
        multi_processor_count=MULTIPROCESSORS,
        regs_per_multiprocessor=64 * 1024,
        max_threads_per_multi_processor=target.threads_per_multiprocessor,
        max_threads_per_block=1024,
        warp_size=WARP_SIZE,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=target.shared_memory_budget,
        gcnArchName="",
    )


@contextmanager
def _scratch_environment() -> Iterator[None]:
    """Sends Inductor's files to a temporary folder, and undoes its and Triton's writes to `os.environ`."""
    saved = dict(os.environ)
    with ScratchFolder() as scratch:
        try:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch)
            yield
        finally:
            for name in os.environ.keys() - saved.keys():
                del os.environ[name]
            os.environ.update(saved)


@contextmanager
def _device_interface(target: Target, properties: SimpleNamespace) -> Iterator[None]:
    """Registers a device interface for CUDA that answers from the target, and never asks the driver."""
    original = device_interface("cuda")

    def returning(value: object) -> Any:
        return staticmethod(lambda *_, **__: value)

    class DeclaredInterface(original):  # type: ignore[misc, valid-type]
        class Worker(original.Worker):  # type: ignore[name-defined]
            get_device_properties = returning(properties)

        get_device_properties = returning(properties)
        is_bf16_supported = returning(target.is_ampere_or_later)
        # Without these three, Inductor would report that Triton is missing.
        is_available = returning(True)
        is_triton_capable = returning(True)
        raise_if_triton_unavailable = returning(None)

    try:
        register_device_interface("cuda", DeclaredInterface)
        yield
    finally:
        register_device_interface("cuda", original)


@contextmanager
def _triton_driver(target: Target) -> Iterator[None]:
    """Gives Triton a driver that only names the target, and keeps kernels' modules from replacing it."""
    from torch._inductor.runtime.triton_helpers import skip_gpu_driver_setup
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    declared = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", target.sm, WARP_SIZE),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: GPU,
    )
    # The public `driver.active` would look for a real driver if none is active yet.
    original = driver._active
    try:
        driver.set_active(declared)
        with skip_gpu_driver_setup():
            yield
    finally:
        driver.set_active(original)


def _forget_the_gpu() -> None:
    """Clears what PyTorch has memoized about the GPU."""
    from torch._inductor.runtime.hints import DeviceProperties

    for module in filter(None, map(sys.modules.get, _MEMOIZING_MODULES)):
        for value in vars(module).values():
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == module.__name__:
                value.cache_clear()
    DeviceProperties.create.cache_clear()
