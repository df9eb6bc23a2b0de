"""Rounds the values of a run in PyTorch as `force_fp16` would, for `quantize="auto"` to measure the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.vulkan.fp16.attention import AttentionSample, OperandRecorder, has_fp16_scores
from ptekit.backends.vulkan.fp16.bounds import MASK_MAGNITUDE
from ptekit.backends.vulkan.fp16.simulation import error_of_sum, is_float32, round_toward_zero
from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, aten_op

# Rounding toward zero shrinks a number by this share on average.
_MEAN_TRUNCATION = 3.5e-4


class Fp16Rounding:
    """Watches the runs of a program whose calls are marked already. `is_in_fp16` reads those marks."""

    def __init__(self, is_in_fp16: Callable[[Node], bool], program: ExportedProgram) -> None:
        self._results = {node for node in programs.varying_nodes(program) if node.op == "call_function"}
        # A view or a KV cache only holds values that are rounded already.
        self._rounded = {
            node
            for node in program.graph.nodes
            if is_float32(node)
            and aten_op(node) is not write_rows
            and not getattr(aten_op(node), "is_view", False)
            and all(map(is_in_fp16, [node] if node in self._results else node.users))
        }
        # The int4 kernel sums in fp16.
        self._sum_errors = {}
        constants = programs.constants(program)
        for layer in filter(None, map(layer_of, program.graph.nodes)):
            packed = packed_in(layer.weight, constants)
            if layer.kind is LayerKind.LINEAR and packed and packed.bits == 4:
                self._sum_errors[layer.call] = error_of_sum(packed.shape[1])
        self._operands = OperandRecorder()
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, node: Node, value: Any) -> Any:
        return self._operands.record(node, self._round(node, value) if node in self._rounded else value)

    def _round(self, node: Node, value: torch.Tensor) -> torch.Tensor:
        if error := self._relative_error(node):
            value = value + torch.randn(value.shape, generator=self._generator) * value.abs().mean() * error
        if aten_op(node) is aten.silu.default:
            # Its sigmoid is stored first.
            value = value * (1 - _MEAN_TRUNCATION)
        rounded = round_toward_zero(value) if node in self._results else value.half().float()
        return rounded if rounded.sum().isfinite() else rounded.where(value.abs() < MASK_MAGNITUDE, value)

    def _relative_error(self, node: Node) -> float:
        """Returns the error of a call's own sums."""
        if aten_op(node) is not attend:
            return self._sum_errors.get(node, 0.0)
        attention = AttentionSample.of(node, self._operands)
        from_scores = attention.error_from_scores() if has_fp16_scores(node) else 0.0
        return error_of_sum(attention.keys.shape[1]) + from_scores
