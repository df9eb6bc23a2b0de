"""The Vulkan backend's record, and its pipeline from a partition to a payload."""

import os
from typing import final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.vulkan.device_profile import with_device_profile
from ptekit.backends.vulkan.families import target_named
from ptekit.backends.vulkan.fp16.budget import keep_within_budget
from ptekit.backends.vulkan.int8_costs import INT8_COSTS
from ptekit.backends.vulkan.ir import Graph
from ptekit.backends.vulkan.ir.text import GraphText
from ptekit.backends.vulkan.kernels.movement import GATHER
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, LINEAR_INT8
from ptekit.backends.vulkan.needs import Assessment, crossing_cost, reason_not_to_cross
from ptekit.backends.vulkan.ops.lowering import lower_program
from ptekit.backends.vulkan.ops.quantized_weight import encodings_for
from ptekit.backends.vulkan.ops.state import reason_not_to_hold
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes import PASSES
from ptekit.backends.vulkan.payload.describe import describe, misfits
from ptekit.backends.vulkan.payload.events import read_event
from ptekit.backends.vulkan.payload.serialize import serialize
from ptekit.backends.vulkan.precisions import precisions_for
from ptekit.backends.vulkan.reference import run_payload
from ptekit.backends.vulkan.sensitive_verdicts import SensitiveVerdicts
from ptekit.backends.vulkan.target import Target
from ptekit.backends.vulkan.validate import validate
from ptekit.exir_ext import transforms
from ptekit.exir_ext.backend import Backend, CachingVerdict, Compiled, Runtime, Targets
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph import debug_handles
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.preprocessor import Preprocessor

# The CPU can run the results of these transforms too, so they come before partitioning.
TRANSFORMS = (
    transforms.remove_clones,
    transforms.adopt_llama_caches,
    transforms.index_by_tensors,
    transforms.adopt_quantized_activations,
    transforms.adopt_quantized_weights,
    transforms.fold_clamps_into_grids,
    transforms.widen_bytes_first,
    transforms.split_complex_numbers,
    transforms.drop_empty_parts,
    transforms.broadcast_uniform_images,
    transforms.compute_experts_densely,
    transforms.addmm_to_linear,
    transforms.fold_constant_sizes,
    transforms.fold_constants,
    transforms.fold_batch_norm,
    transforms.compute_in_float32,
    transforms.drop_dead_code,
    transforms.tabulate_buckets,
    transforms.fuse_rms_norm,
    transforms.fuse_tanh_gelu,
    transforms.fuse_views,
    transforms.drop_dead_code,
    transforms.mark_sensitive_calls,
)


@final
class VulkanBackend(Preprocessor, BackendDetails):
    """The preprocessor that ExecuTorch finds under the runtime's name for the delegate."""

    options = VulkanOptions

    @staticmethod
    def build(program: ExportedProgram, options: VulkanOptions) -> PreprocessResult:
        # TRANSFORMS run here too, because `to_edge(...).to_backend(...)` offers no earlier chance.
        transforms.apply_transforms(program, (*TRANSFORMS, transforms.fuse_conv_with_clamp))
        record_stage("partition", program)
        graph = lower_program(program, options)
        run_passes(graph, options)
        payload, weights = serialize(graph)
        assessment = Assessment(graph)
        return Compiled(
            processed_bytes=payload,
            # The runtime's profiler reports each call's index as its `delegate_node_id`.
            debug_handle_map={index: call.debug_handles for index, call in enumerate(graph.calls)},
            data_store_output=weights.output(),
            warnings=_misfit_warnings(options.target, assessment.misfits(options.target)),
            needs=assessment.summary(),
            notes=_notes(program, graph, options),
            with_fp16_scales=_with_fp16_scales(program, graph),
        )


def run_passes(graph: Graph, options: VulkanOptions) -> None:
    """Runs the passes that the options ask for, and validates the finished graph."""
    record_stage("vulkan-calls", GraphText(graph))
    for graph_pass in PASSES:
        if graph_pass.is_wanted(options):
            graph_pass.run(graph, options.target)
            record_stage(f"vulkan-{graph_pass.name}", GraphText(graph))
    validate(graph, options.target)


def _notes(program: ExportedProgram, graph: Graph, options: VulkanOptions) -> list[tuple[Node, str]]:
    """Returns the notes for the report: why nodes stay in float32, and then the graph's other notes."""
    nodes = {handle: node for node in program.graph.nodes for handle in debug_handles(node)}

    def by_node(notes: dict[int, str]) -> list[tuple[Node, str]]:
        return list({nodes[handle]: text for handle, text in notes.items() if handle in nodes}.items())

    reasons = graph.float32_reasons if options.force_fp16 else {}
    float32_notes = {handle: f"it stays float32: {reason}" for handle, reason in reasons.items()}
    return by_node(float32_notes) + by_node(graph.notes)


def _with_fp16_scales(program: ExportedProgram, graph: Graph) -> list[Node]:
    """Returns the nodes that became quantized matmuls in fp16, or lookups that gather fp16 scales."""
    handles = {
        handle
        for call in graph.calls
        if call.name in (LINEAR_INT4, LINEAR_INT8, GATHER) and call.result.dtype == torch.float16
        for handle in call.debug_handles
    }
    return [node for node in program.graph.nodes if not handles.isdisjoint(debug_handles(node))]


def _misfit_warnings(target: Target, excesses: list[str]) -> list[str]:
    """Returns one warning for all the ways in which a delegate exceeds the target, if there are any."""
    if not excesses:
        return []
    more = f", and {len(excesses) - 1} more" if len(excesses) > 1 else ""
    return [f"a delegate is beyond the target ({target.name}), and may fail there: {excesses[-1]}{more}"]


def runtime_as(name: str) -> Runtime:
    """Returns the real runtime, made to report the limits of the named target."""
    target = target_named(name)
    runtime = find_runtime()
    if not runtime:
        raise UsageError("running as a target needs the real Vulkan runtime: set PTEKIT_VULKAN_RUNTIME")
    return with_device_profile(runtime, target)


def find_runtime() -> Runtime | None:
    """Returns the real runtime if PTEKIT_VULKAN_RUNTIME names its library."""
    library = os.environ.get("PTEKIT_VULKAN_RUNTIME")
    if not library:
        return None
    if not os.path.isfile(library):
        raise UsageError(f"PTEKIT_VULKAN_RUNTIME is set to {library}, which is no file")
    return Runtime("the real Vulkan runtime", libraries=(os.path.abspath(library),))


BACKEND = Backend(
    name="vulkan",
    summary="GPUs, through ExecuTorch's Vulkan runtime",
    details=VulkanBackend,
    transforms=TRANSFORMS,
    verdict=CachingVerdict(SensitiveVerdicts),
    run_payload=run_payload,
    find_runtime=find_runtime,
    describe=describe,
    reason_not_to_cross=reason_not_to_cross,
    targets=Targets(misfits, runtime_as),
    encodings=encodings_for,
    int8_costs=INT8_COSTS,
    precisions=precisions_for,
    calibrate=keep_within_budget,
    holds_state=True,
    reason_not_to_hold=reason_not_to_hold,
    shares_state=False,
    takes_other_forms=True,
    crossing_cost=crossing_cost,
    read_event=read_event,
    narrows_int64=lambda options: options.downcast_64_bit,
    device_options=("targets", "texture_limits", "force_fp16"),
)


@final
class VulkanPartitioner(SharedPartitioner):
    """The partitioner for `to_edge_transform_and_lower` and `to_backend`. `ptekit backends` lists options."""

    backend = BACKEND
