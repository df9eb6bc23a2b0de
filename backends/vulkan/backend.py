"""The Vulkan backend's record, and its pipeline from a partition to a payload."""

import os
from typing import final

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram

from ptekit.backends.vulkan.describe import GraphText, describe
from ptekit.backends.vulkan.fusion import fuse_calls
from ptekit.backends.vulkan.layout import choose_layouts
from ptekit.backends.vulkan.lowering import lower_program, verdict
from ptekit.backends.vulkan.memory import plan_memory
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.precision import use_half_precision
from ptekit.backends.vulkan.reference import run_payload
from ptekit.backends.vulkan.serialize import serialize
from ptekit.backends.vulkan.validate import validate
from ptekit.backends.vulkan.wire import ALIGNMENT
from ptekit.exir_ext import transforms
from ptekit.exir_ext.backend import Backend, Runtime
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.executorch_internals import named_data_store
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.preprocessor import Preprocessor

# What these leave can run on the CPU too, so they come before partitioning.
TRANSFORMS = (
    transforms.remove_clones,
    transforms.addmm_to_linear,
    transforms.fold_constants,
    transforms.fold_batch_norm,
    transforms.fuse_rms_norm,
    transforms.fuse_tanh_gelu,
    transforms.fuse_views,
    transforms.drop_dead_code,
)


@final
class VulkanBackend(Preprocessor, BackendDetails):
    options = VulkanOptions

    @staticmethod
    def build(program: ExportedProgram, options: VulkanOptions) -> PreprocessResult:
        # TRANSFORMS again, because `to_edge(...).to_backend(...)` offers no earlier chance.
        transforms.apply_transforms(program, (*TRANSFORMS, transforms.fuse_conv_with_clamp))
        record_stage("partition", program)
        graph = lower_program(program, options)
        record_stage("vulkan-calls", GraphText(graph))
        fuse_calls(graph, options.texture_limits)
        record_stage("vulkan-fused", GraphText(graph))
        if options.force_fp16:
            use_half_precision(graph, options.texture_limits)
        choose_layouts(graph, options)
        if not options.skip_memory_planning:
            plan_memory(graph)
        record_stage("vulkan-layouts-and-memory", GraphText(graph))
        validate(graph, options.texture_limits)
        payload, weights = serialize(graph)
        return PreprocessResult(
            processed_bytes=payload,
            # The runtime's profiler reports each call's index as its `delegate_node_id`.
            debug_handle_map={index: call.debug_handles for index, call in enumerate(graph.calls)},
            data_store_output=named_data_store(weights, ALIGNMENT),
        )


def find_runtime() -> Runtime | None:
    if not (library := os.environ.get("PTEKIT_VULKAN_RUNTIME")):
        return None
    if not os.path.isfile(library):
        raise UsageError(f"PTEKIT_VULKAN_RUNTIME is set to {library}, which is no file")
    return Runtime("the real Vulkan runtime", libraries=(os.path.abspath(library),))


BACKEND = Backend(
    name="vulkan",
    summary="GPUs, through ExecuTorch's Vulkan runtime",
    details=VulkanBackend,
    transforms=TRANSFORMS,
    verdict=verdict,
    run_payload=run_payload,
    find_runtime=find_runtime,
    describe=describe,
)


@final
class VulkanPartitioner(SharedPartitioner):
    """For `to_edge_transform_and_lower` and `to_backend`. `ptekit backends` lists the options."""

    backend = BACKEND
