"""XNNPACK's partitioner for ExecuTorch's standard flow, extended to the calls that ptekit has quantized."""

from dataclasses import replace
from functools import partial
from typing import Any, final

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.utils import is_param_node
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.xnnpack.compiler import compile_partition, is_quantized
from ptekit.backends.xnnpack.refusals import reason_to_refuse
from ptekit.backends.xnnpack.separate_values import needs_separate_values
from ptekit.exir_ext.encodings.on_cpu import is_claimed
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.preprocessor import TAG_PREFIX, Preprocessor


@final
class XnnpackBackend(Preprocessor, BackendDetails):
    """The preprocessor that ExecuTorch finds for the partitions that its own would get wrong."""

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


def _with_refusals(config: Any) -> type[XNNPartitionerConfig]:
    """Returns one of ExecuTorch's configs, made to decline the calls that its compiler gets wrong."""

    class Refusing(config):
        def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
            is_refused = reason_to_refuse(node, partial(is_param_node, ep))
            return not is_refused and super().check_constraints(node, ep)

    return Refusing


class QuantizedXnnpackPartitioner(XnnpackPartitioner):
    """Partitions as ExecuTorch does, and has ptekit compile a program that ExecuTorch cannot."""

    def __init__(self) -> None:
        configs = map(_with_refusals, ALL_PARTITIONER_CONFIGS)
        super().__init__(configs=[*configs, _RoundingConfig, _QuantizedLinearConfig])

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        if not (is_quantized(exported_program) or needs_separate_values(exported_program)):
            return result
        XnnpackBackend.claim_name()
        for node in exported_program.graph.nodes:
            if (tag := node.meta.get("delegation_tag")) in result.partition_tags:
                node.meta["delegation_tag"] = TAG_PREFIX + tag
        tags = {TAG_PREFIX + tag: spec for tag, spec in result.partition_tags.items()}
        return replace(result, partition_tags=tags)
