"""A payload's targets, kernels and weights. Its libraries are read as data, and never loaded."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

from ptekit.backends.cuda.library import Manifest
from ptekit.backends.cuda.options import FIRST_GPU, CudaOptions, other_gpu_problem
from ptekit.backends.cuda.payload import Payload, Variant, Weight
from ptekit.exir_ext.device.device import target_device
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.payload_facts import TF32, PayloadFacts, WeightPart


def describe(
    data: bytes | memoryview, named_data: Mapping[str, bytes | memoryview], specs: Sequence[CompileSpec]
) -> PayloadFacts:
    payload = Payload.parse(data)
    exact = [variant for variant in payload.variants if not variant.is_fallback]
    details: dict[str, Any] = {
        "targets": [f"sm_{variant.sm}" for variant in exact],
        "PTX": [f"compute_{variant.ptx}" for variant in payload.variants if variant.ptx],
        "weights": len(payload.weights),
        "weight bytes": sum({weight.key: weight.bytes for weight in payload.weights}.values()),
    }
    libraries = {variant.key: variant for variant in exact if variant.key in named_data}
    details |= {f"registers on sm_{each.sm}": _registers(each, named_data) for each in libraries.values()}
    tf32 = CudaOptions.from_compile_specs(spec for spec in specs if spec.key == "tf32").tf32
    problems = [
        f"the library for sm_{each.sm} is not in the file" for each in exact if each.key not in named_data
    ]
    if (device := target_device(specs)).index != FIRST_GPU.index:
        problems.append(other_gpu_problem(device))
    is_ours = any(Manifest.of(named_data[key]) for key in libraries)
    return PayloadFacts(
        summary=f"for {', '.join(details['targets'])}{', with PTX' * bool(details['PTX'])}",
        details=details,
        data_keys=list(dict.fromkeys([each.key for each in exact] + [each.key for each in payload.weights])),
        problems=problems,
        approximations={TF32: 1e-2} if tf32 else {},
        weights=[
            WeightPart(each.name.partition("-")[0], each.key, _dtype_name(each)) for each in payload.weights
        ],
        has_state=any(map(_is_state, payload.weights)) if is_ours else None,
    )


def _is_state(weight: Weight) -> bool:
    """The key of state has its name after a method's and a slash. No other weight's name has a slash."""
    return "/" in weight.key


def _dtype_name(weight: Weight) -> str:
    with suppress(KeyError, RuntimeError, ValueError):
        return dtype_name(get_scalar_type(ScalarType(weight.scalar_type)))
    return "unknown"


def _registers(variant: Variant, named_data: Mapping[str, bytes | memoryview]) -> dict[str, int]:
    """By kernel."""
    manifest = Manifest.of(named_data[variant.key])
    return {kernel.name: kernel.registers for kernel in manifest.kernels} if manifest else {}
