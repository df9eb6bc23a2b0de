"""Puts libraries and weights into the form that the runtime loads."""

import hashlib
from collections.abc import Mapping

import torch
from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram

from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.library import Manifest
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.payload import Payload, Variant, Weight
from ptekit.backends.cuda.problems import record_problems
from ptekit.backends.cuda.targets import Target
from ptekit.exir_ext.blobs import blob_of
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.executorch_internals import named_data_store
from ptekit.exir_ext.graph import debug_handles, programs
from ptekit.exir_ext.graph.state import STATE_NAME
from ptekit.exir_ext.preprocessor import Compiled


def package(
    program: ExportedProgram,
    computation: Computation,
    libraries: Mapping[Target, bytes],
    options: CudaOptions,
) -> Compiled:
    keys = {target: f"{hashlib.sha256(library).hexdigest()}_so_blob" for target, library in libraries.items()}
    manifests = {target: Manifest.of(library) for target, library in libraries.items()}
    wanted = {name for manifest in manifests.values() if manifest for name in manifest.weights}
    for target, manifest in manifests.items():
        record_stage(
            f"cuda-kernels-{target}", "\n".join(each.source for each in manifest.kernels) if manifest else ""
        )
    values = programs.weights(program)
    weights, blobs = [], {}
    for node, name in computation.weights.items():
        if name in wanted:
            tensor = values[node]
            layout = torch.empty(tensor.shape, device="meta", memory_format=computation.memory_format(node))
            digest, blob = blob_of(tensor.permute(layout.dim_order()))
            # The runtime gives one allocation to all that have one key, in whichever method.
            key = f"cuda_fqn_weight:cuda:{node.meta.get(STATE_NAME, name)}:{digest}"
            scalar_type = int(scalar_type_enum(tensor.dtype))
            weights.append(Weight(name, key, len(blob), scalar_type, tuple(tensor.shape), layout.stride()))
            blobs[key] = blob

    manifest = manifests[oldest := min(manifests)]
    untuned = record_problems(manifest, oldest, options.tuning) if manifest and options.tuning else []
    handles = sorted({handle for call in computation.calls for handle in debug_handles(call)})
    stored = {keys[target]: library for target, library in libraries.items()}
    return Compiled(
        processed_bytes=Payload(_variants(keys), weights).to_bytes(),
        # The runtime times the library as a whole.
        debug_handle_map={0: tuple(handles)},
        data_store_output=named_data_store(stored, alignment=16, external={options.data_name: blobs}),
        warnings=[
            f"kernel {kernel.name} spills {kernel.spilled_bytes} bytes of registers on {target}"
            for target, manifest in manifests.items()
            for kernel in (manifest.kernels if manifest else ())
            if kernel.spilled_bytes
        ]
        + untuned,
    )


def _variants(keys: Mapping[Target, str]) -> list[Variant]:
    """Among several, only a variant marked as the fallback may offer PTX. The oldest serves the most GPUs."""
    oldest = min(keys)
    ptx = oldest.sm if oldest.has_portable_ptx else 0
    if len(keys) == 1:
        return [Variant(oldest.sm, ptx, False, keys[oldest])]
    exact = [Variant(target.sm, 0, False, key) for target, key in keys.items()]
    return [*exact, Variant(oldest.sm, ptx, True, keys[oldest])] if ptx else exact
