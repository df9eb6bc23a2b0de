"""XNNPACK's partitioner for ExecuTorch's standard flow, extended to the calls that ptekit has quantized."""

from dataclasses import replace
from typing import final

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.xnnpack.compiler import compile_partition, is_quantized
from ptekit.exir_ext.encodings.on_cpu import is_claimed
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.preprocessor import TAG_PREFIX, Preprocessor


@final
class XnnpackBackend(Preprocessor, BackendDetails):
    """The preprocessor that ExecuTorch finds for the partitions of a quantized program."""

    @staticmethod
    def build(program: ExportedProgram, options: Options) -> PreprocessResult:
        return compile_partition(program)


class _RoundingConfig(XNNPartitionerConfig):
    target_name = "round_to_grid.default"

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        return is_claimed(node)

    def get_node_and_deps(self, node: Node, ep: ExportedProgram) -> list[Node]:
        return [node]

    def supported_precision_types(self) -> list[ConfigPrecisionType]:
        return [ConfigPrecisionType.FP32]


class _QuantizedLinearConfig(_RoundingConfig):
    target_name = "quantized_linear.default"

    def get_node_and_deps(self, node: Node, ep: ExportedProgram) -> list[Node]:
        _, weight, *bias = node.all_input_nodes
        return [node, weight, *weight.all_input_nodes, *bias]


class QuantizedXnnpackPartitioner(XnnpackPartitioner):
    """Partitions a float program as ExecuTorch does, and has ptekit compile a quantized one."""

    def __init__(self) -> None:
        super().__init__(configs=[*ALL_PARTITIONER_CONFIGS, _RoundingConfig, _QuantizedLinearConfig])

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        if not is_quantized(exported_program):
            return result
        XnnpackBackend.claim_name()
        for node in exported_program.graph.nodes:
            if (tag := node.meta.get("delegation_tag")) in result.partition_tags:
                node.meta["delegation_tag"] = TAG_PREFIX + tag
        tags = {TAG_PREFIX + tag: spec for tag, spec in result.partition_tags.items()}
        return replace(result, partition_tags=tags)
