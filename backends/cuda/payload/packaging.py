"""Packages libraries and weights as the payload and the named data that the runtime loads."""

from collections.abc import Container, Mapping

import torch
from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram

from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload.format import Payload, Variant, Weight
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.problems import record_problems
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.graph import debug_handles, programs
from ptekit.exir_ext.graph.state import STATE_NAME
from ptekit.exir_ext.named_data import NamedData
from ptekit.exir_ext.preprocessor import Compiled

_LIBRARY_SUFFIX = "_so_blob"


def is_library(key: str) -> bool:
    """Says whether a key of the named data is that of a compiled library."""
    return key.endswith(_LIBRARY_SUFFIX)


def package(
    program: ExportedProgram,
    computation: Computation,
    libraries: Mapping[Target, bytes],
    options: CudaOptions,
) -> Compiled:
    """Returns a partition's result, with the libraries in the `.pte` and the weights in the `.ptd`."""
    used_weights: set[str] = set()
    warnings = []
    manifests = {}
    for target, library in libraries.items():
        manifest = Manifest.of(library)
        assert manifest is not None, "ptekit links a manifest into every library"
        manifests[target] = manifest
        used_weights.update(manifest.weights)
        record_stage(f"cuda-kernels-{target}", "\n".join(kernel.source for kernel in manifest.kernels))
        warnings += [
            f"kernel {kernel.name} spills {kernel.spilled_bytes} bytes of registers on {target}"
            for kernel in manifest.kernels
            if kernel.spilled_bytes
        ]
    if options.tuning:
        oldest = min(libraries)
        warnings += record_problems(manifests[oldest].problems, oldest, options.tuning)

    data = NamedData()
    keys = {target: data.add(library, suffix=_LIBRARY_SUFFIX) for target, library in libraries.items()}
    weights = _weights(program, computation, used_weights, data, options.data_name)
    handles = sorted({handle for call in computation.calls for handle in debug_handles(call)})
    return Compiled(
        processed_bytes=Payload(_variants(keys), weights).to_bytes(),
        # The runtime times the library as a whole.
        debug_handle_map={0: tuple(handles)},
        data_store_output=data.output(),
        warnings=warnings,
    )


def _weights(
    program: ExportedProgram, computation: Computation, used_names: Container[str], data: NamedData, file: str
) -> list[Weight]:
    """Stores each weight that a library uses in a `.ptd` file, and returns the payload's entries for them."""
    values = programs.weights(program)
    weights = []
    for node, name in computation.weights.items():
        if name not in used_names:
            continue
        tensor = values[node]
        layout = torch.empty(tensor.shape, device="meta", memory_format=computation.memory_format(node))
        # The runtime gives one allocation to all weights with the same key, across methods.
        prefix = f"cuda_fqn_weight:cuda:{node.meta.get(STATE_NAME, name)}:"
        key = data.add(tensor.permute(layout.dim_order()), prefix=prefix, file=file)
        weights.append(
            Weight(
                name=name,
                key=key,
                bytes=tensor.nbytes,
                scalar_type=int(scalar_type_enum(tensor.dtype)),
                sizes=tuple(tensor.shape),
                strides=layout.stride(),
            )
        )
    return weights


def _variants(keys: Mapping[Target, str]) -> list[Variant]:
    """Returns a variant for each library, and offers the PTX of the oldest that uses tensor cores."""
    oldest = min((target for target in keys if target.is_ampere_or_later), default=min(keys))
    ptx = oldest.sm if oldest.has_portable_ptx else 0
    if len(keys) == 1:
        return [Variant(oldest.sm, ptx, is_fallback=False, key=keys[oldest])]
    # Among several variants, the runtime lets only a fallback offer PTX.
    variants = [Variant(target.sm, ptx=0, is_fallback=False, key=key) for target, key in keys.items()]
    if ptx:
        variants.append(Variant(oldest.sm, ptx, is_fallback=True, key=keys[oldest]))
    return variants
