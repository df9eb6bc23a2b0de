"""Makes CUDA programs for tests, and looks inside them."""

import torch
from executorch.exir import to_edge_transform_and_lower

import ptekit
from ptekit.backends.cuda import CudaBackend, CudaPartitioner
from ptekit.backends.cuda.payload.format import Payload
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.executorch_reader import named_blobs, parse_pte
from ptekit.tests.support.models import export


def lower(model, *inputs, dynamic=None, **options):
    return ptekit.lower(export(model, *inputs, dynamic=dynamic), backend="cuda", options=options)


def by_standard_flow(model, *inputs, specs=()):
    """Returns the program and the report."""
    partitioner = CudaPartitioner([CudaBackend.generate_method_name_compile_spec("forward"), *specs])
    exported = torch.export.export(model, inputs, strict=True)
    return to_edge_transform_and_lower(
        exported, partitioner=[partitioner]
    ).to_executorch(), partitioner.report


def check(model, *calls, dynamic=None, tolerance=1e-5, **options):
    """Lowers on the first call's inputs, and compares every call with eager."""
    lowered = lower(model, *calls[0], dynamic=dynamic, **options)
    assert_matches_eager(cuda_simulator, lowered, model, *calls, tolerance=tolerance)
    return lowered


def is_whole(report):
    return len(report.partitions) == 1 and not report.cpu_operators


def payloads(program):
    return [Payload.parse(entry.data) for entry in parse_pte(program.buffer).program.backend_delegate_data]


def libraries(program):
    blobs = named_blobs(parse_pte(program.buffer).named_data)
    keys = {variant.key for payload in payloads(program) for variant in payload.variants}
    return [blob for key, blob in blobs.items() if key in keys]


def kernels(program):
    return [kernel for library in libraries(program) for kernel in Manifest.of(library).kernels]
