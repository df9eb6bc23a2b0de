"""Has AOTInductor generate a computation's Triton kernels, and the C++ wrapper that launches them."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ptekit.backends.cuda.computation import Computation, shape_of
from ptekit.backends.cuda.inductor.declared_gpu import declared_gpu
from ptekit.backends.cuda.inductor.fake_tensors import FakeTensors
from ptekit.backends.cuda.inductor.module import gpu_module
from ptekit.backends.cuda.inductor.settings import INDUCTOR_OPTIONS
from ptekit.backends.cuda.inductor.traffic import moved_bytes
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.verdict import Refusal, require

# The C++ class that a wrapper defines, which derives from the `Part` of `compiling/include/library.h`.
PART_CLASS = "Code"
_RUN = "run_impl(AtenTensorHandle* input_handles, AtenTensorHandle* output_handles, cudaStream_t stream)"


class KernelSource(NamedTuple):
    """A Triton kernel as Inductor generated it."""

    name: str
    # The name of the kernel's function in `source`, which is a whole Python module.
    function: str
    source: str

    @property
    def unnamed_source(self) -> str:
        return self.source.replace(self.name, "")


@dataclass(frozen=True)
class Wrapper:
    """AOTInductor's host code for a computation, to be put into a namespace of its own."""

    source: str
    # The names of the weights that the code asks the runtime for.
    weights: list[str]
    # The bytes that all launches read and write, at the example's sizes.
    moved_bytes: int
    # The number of launches of each kernel, by name.
    launches: Counter[str]

    def with_kernels_renamed(self, names: Mapping[str, str]) -> "Wrapper":
        """Returns a wrapper that loads the fat binaries of these kernels, given by its own names for them."""
        source = re.sub(
            r"\b__(\w+)_start\b", lambda match: f"__{names.get(match[1], match[1])}_start", self.source
        )
        launches = Counter(names[name] for name in self.launches.elements())
        return replace(self, source=source, launches=launches)


# Compiles the kernels, and returns Inductor's launch parameters for each, by name.
KernelCompiler = Callable[[list[KernelSource]], dict[str, dict[str, Any]]]


class _Finished(BaseException):
    """Stops Inductor, and carries C++ source past its handlers. Only a whole wrapper comes with a graph."""

    def __init__(self, source: str, graph: Any = None) -> None:
        self.source = source
        self.graph = graph


def runtime_calls(source: str) -> set[str]:
    """Returns the runtime's `aoti_torch_` functions that C++ source calls."""
    return set(re.findall(r"\b(aoti_torch_\w+)\(", source))


def trial_runtime_calls(computation: Computation, options: CudaOptions, target: Target) -> set[str]:
    """Returns the runtime's functions that a computation's library would call, without compiling a kernel.

    Raises a Refusal if Inductor cannot compile the computation.
    """

    def stop(codegen: Any) -> None:
        raise _Finished(codegen.wrapper_call.getvalue())

    finished = _run_inductor(computation, options, target, TileSelector(target), stop)
    if finished.graph is not None:
        raise PtekitError("Inductor finished without reaching its kernels")
    return runtime_calls(finished.source)


def generate_wrapper(
    computation: Computation,
    options: CudaOptions,
    target: Target,
    selector: TileSelector,
    compile_kernels: KernelCompiler,
) -> Wrapper:
    """Runs Inductor, which calls `compile_kernels` when it has the kernels and needs to launch them."""
    total_bytes = 0

    def on_kernels(codegen: Any) -> None:
        nonlocal total_bytes
        from torch._inductor.codecache import CudaKernelParamCache

        sources = list(_kernel_sources(codegen.kernel_autotune_defs.getvalue()))
        CudaKernelParamCache.cache.update(compile_kernels(sources))
        total_bytes = moved_bytes()

    finished = _run_inductor(computation, options, target, selector, on_kernels)
    weights = [finished.graph.dynamo_flat_name_to_original_fqn.get(name) for name in finished.graph.constants]
    require(all(weights), "Inductor made a constant of its own")
    source = finished.source.replace("namespace torch::aot_inductor {", "inline namespace generated {")
    launches = Counter(re.findall(r"^\s*call_(\w+)\(", source, re.MULTILINE))
    return Wrapper(source, weights, total_bytes, launches)


def _run_inductor(
    computation: Computation,
    options: CudaOptions,
    target: Target,
    selector: TileSelector,
    on_kernels: Callable[[Any], None],
) -> _Finished:
    """Runs Inductor up to its finished wrapper, or until `on_kernels` stops it."""

    def check_then_continue(codegen: Any) -> None:
        fakes.require_no_assumptions()
        on_kernels(codegen)

    with (
        declared_gpu(target, tf32=options.tf32),
        _wrapper_codegen("cuda", check_then_continue),
        # Inductor takes this one for a graph in which it sees no tensor on the GPU.
        _wrapper_codegen("cpu", check_then_continue),
        torch.no_grad(),
    ):
        from torch._inductor.virtualized import V

        from ptekit.backends.cuda.inductor.choices import SingleTileChoices

        shapes = map(shape_of, computation.inputs)
        fakes = FakeTensors(shapes, computation.fixed_sizes, computation.typical_sizes)
        module, inputs = gpu_module(computation, fakes, options, selector)
        try:
            with V.set_choices_handler(SingleTileChoices(selector, options.tf32)):
                torch._inductor.aot_compile(module, inputs, options=dict(INDUCTOR_OPTIONS))
        except _Finished as finished:
            return finished.with_traceback(None)
        except Exception as error:
            raise _unwrapped(error) from error
    raise PtekitError("Inductor finished without writing a wrapper")


@contextmanager
def _wrapper_codegen(device: str, on_kernels: Callable[[Any], None]) -> Iterator[None]:
    """Registers a C++ wrapper generator for `device` that neither autotunes nor goes on to a build."""
    from torch._inductor.codegen import common
    from torch._inductor.virtualized import V

    common.init_backend_registration()
    original: Any = common.get_wrapper_codegen_for_device(device, cpp_wrapper=True)
    unchanged: dict[str, Any] = {
        "device_scheduling": common.get_scheduling_for_device(device),
        "device_wrapper_codegen": common.get_wrapper_codegen_for_device(device),
        "device_fx_wrapper_codegen": common.get_wrapper_codegen_for_device(device, fx_wrapper=True),
        "device_custom_pass": common.get_custom_backend_pass_for_device(device),
        "device_custom_config": common.get_custom_backend_config_for_device(device),
    }

    class SourceOnlyCodegen(original):
        @staticmethod
        def create(*_: Any) -> "SourceOnlyCodegen":
            return SourceOnlyCodegen()

        # `library.h` and `interface.cpp` take the place of AOTInductor's headers and its model class.

        def write_header(self) -> None:
            pass

        def add_device_include(self, device: str) -> None:
            pass

        def codegen_model_constructor(self) -> None:
            pass

        def codegen_const_run_driver(self) -> None:
            pass

        def _write_aoti_entry_point_signature(self) -> None:
            self.prefix.splice_aot(f"struct {PART_CLASS} : Part {{ void {_RUN} override; }};\n")
            self.prefix.splice_aot(f"void {PART_CLASS}::{_RUN} {{\n")

        def generate_and_run_autotune_block(self) -> None:
            # Inductor would load the kernels on the GPU and time them.
            on_kernels(self)

        def generate(self, is_inference: bool) -> None:
            # Inductor's own build needs a CUDA toolkit, and targets this machine's processor.
            wrapper, _ = super().generate(is_inference)
            raise _Finished(wrapper.value, V.graph)

    try:
        common.register_backend_for_device(device, device_cpp_wrapper_codegen=SourceOnlyCodegen, **unchanged)
        yield
    finally:
        common.register_backend_for_device(device, device_cpp_wrapper_codegen=original, **unchanged)


def _unwrapped(error: BaseException) -> Exception:
    """Returns ptekit's own error if Inductor wrapped one, or else a Refusal that quotes the root cause."""
    while not isinstance(error, PtekitError | Refusal):
        cause = error.__cause__ or error.__context__
        if cause is None:
            return Refusal(f"Inductor cannot compile it: {first_line(error)}")
        error = cause
    return type(error)(*error.args)


def _kernel_sources(definitions: str) -> Iterator[KernelSource]:
    """Parses each statement of the form `NAME = async_compile.triton(FUNCTION, SOURCE, ...)`."""
    for statement in ast.parse(definitions).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [function, source, *_])):
                yield KernelSource(name, ast.literal_eval(function), ast.literal_eval(source))
