"""Describes a delegate's targets, kernels and weights. Its libraries are read as data, and never loaded."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

from ptekit.backends.cuda.options import FIRST_GPU, CudaOptions, other_gpu_problem
from ptekit.backends.cuda.payload.format import Payload, Weight
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.exir_ext.device.device import target_device
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.payload_facts import TF32, PayloadFacts, WeightPart

_TF32_TOLERANCE = 1e-2


def describe(
    data: bytes | memoryview, named_data: Mapping[str, bytes | memoryview], specs: Sequence[CompileSpec]
) -> PayloadFacts:
    payload = Payload.parse(data)
    # A fallback repeats the library of another variant.
    variants = [variant for variant in payload.variants if not variant.is_fallback]
    details: dict[str, Any] = {
        "targets": [f"sm_{variant.sm}" for variant in variants],
        "PTX": [f"compute_{variant.ptx}" for variant in payload.variants if variant.ptx],
        "weights": len(payload.weights),
        "weight bytes": sum({weight.key: weight.bytes for weight in payload.weights}.values()),
    }
    summary = f"for {', '.join(details['targets'])}"
    if details["PTX"]:
        summary += ", with PTX"

    libraries = {variant.key: variant for variant in variants if variant.key in named_data}
    is_from_ptekit = False
    for key, variant in libraries.items():
        manifest = Manifest.of(named_data[key])
        is_from_ptekit |= manifest is not None
        kernels = manifest.kernels if manifest else []
        details[f"registers on sm_{variant.sm}"] = {kernel.name: kernel.registers for kernel in kernels}
        if manifest and manifest.token_bytes:
            details["launches for a token"] = sum(kernel.token_launches for kernel in kernels)
            details["bytes moved for a token"] = manifest.token_bytes
            details["least bytes for a token"] = manifest.least_token_bytes

    tf32 = CudaOptions.from_compile_specs(spec for spec in specs if spec.key == "tf32").tf32
    problems = [
        f"the library for sm_{variant.sm} is not in the file"
        for variant in variants
        if variant.key not in named_data
    ]
    device = target_device(specs)
    if device.index != FIRST_GPU.index:
        problems.append(other_gpu_problem(device))
    data_keys = [variant.key for variant in variants] + [weight.key for weight in payload.weights]
    return PayloadFacts(
        summary=summary,
        details=details,
        data_keys=list(dict.fromkeys(data_keys)),
        problems=problems,
        approximations={TF32: _TF32_TOLERANCE} if tf32 else {},
        weights=[_weight_part(weight) for weight in payload.weights],
        has_state=any(map(_is_state, payload.weights)) if is_from_ptekit else None,
    )


def _weight_part(weight: Weight) -> WeightPart:
    # The parts of a quantized weight are named NAME-NUMBER.
    name, _, _ = weight.name.partition("-")
    return WeightPart(name, weight.key, _dtype_name(weight))


def _is_state(weight: Weight) -> bool:
    """Says whether a weight is mutated. Only such a weight has a slash in its key, as in METHOD/NAME."""
    return "/" in weight.key


def _dtype_name(weight: Weight) -> str:
    with suppress(KeyError, RuntimeError, ValueError):
        return dtype_name(get_scalar_type(ScalarType(weight.scalar_type)))
    return "unknown"
