"""The CUDA backend's record, and its classes for ExecuTorch's standard flow."""

from collections.abc import Iterable, Mapping
from typing import Any, final

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram

from ptekit.backends.cuda.compiling.libraries import compile_libraries
from ptekit.backends.cuda.compiling.symbols import native_parts
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.describe import describe
from ptekit.backends.cuda.payload.packaging import is_library, package
from ptekit.backends.cuda.simulator import find_runtime
from ptekit.backends.cuda.verdict import verdict
from ptekit.exir_ext import transforms
from ptekit.exir_ext.backend import Backend, Compiled, DecoderStyle, Preprocessor
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.partition import SharedPartitioner


@final
class CudaBackend(Preprocessor, BackendDetails):
    """Compiles a partition for ExecuTorch's CUDA delegate."""

    options = CudaOptions

    @staticmethod
    def build(program: ExportedProgram, options: CudaOptions) -> Compiled:
        computation = Computation.of(transforms.drop_dead_code(program))
        record_stage("partition", program)
        return package(program, computation, compile_libraries(computation, options), options)

    @staticmethod
    def generate_method_name_compile_spec(method_name: str) -> CompileSpec:
        options = CudaOptions.parse({"method_name": method_name})
        return CompileSpec("method_name", options.method_name.encode())

    @staticmethod
    def generate_data_name_compile_spec(data_name: str) -> CompileSpec:
        options = CudaOptions.parse({"data_name": data_name})
        return CompileSpec("data_name", options.data_name.encode())


BACKEND = Backend(
    name="cuda",
    summary="NVIDIA GPUs, through AOTInductor, compiled with no GPU",
    details=CudaBackend,
    # Nothing is folded: Inductor fuses instead, and unchanged weights stay tied and shared.
    transforms=[
        transforms.adopt_quantized_activations,
        transforms.adopt_quantized_weights,
        transforms.drop_dead_code,
    ],
    verdict=verdict,
    find_runtime=find_runtime,
    describe=describe,
    holds_state=True,
    passes_sizes=False,
    native_parts=native_parts,
    device_options=("targets",),
    is_code=is_library,
    decoder_style=lambda options: DecoderStyle(has_decode_method=True, keeps_rings=options.rings),
)


@final
class CudaPartitioner(SharedPartitioner):
    """The partitioner for the standard flow. It takes options as compile specs, as keywords, or both."""

    backend = BACKEND

    def __init__(self, compile_spec: Iterable[CompileSpec] = (), **options: Any) -> None:
        specs = None if isinstance(compile_spec, Mapping | CompileSpec) else list(compile_spec)
        if specs is None or not all(isinstance(spec, CompileSpec) for spec in specs):
            raise UsageError("CudaPartitioner takes a list of CompileSpecs, and options as keywords")
        parsed = vars(CudaOptions.from_compile_specs(specs))
        super().__init__({spec.key: parsed[spec.key] for spec in specs}, **options)
        self.delegation_spec = DelegationSpec(BACKEND.delegate_id, self.options.to_compile_specs())
