"""Lowers the quantization operators that no backend takes to ExecuTorch's quantized CPU kernels.

The weights stay quantized in the file.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import LayerKind, layer_using
from ptekit.exir_ext.encodings.operators import dequantize, is_quantized_weight, packed_in, round_to_grid
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.executorch_internals import quantized_operators
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op


def use_quantized_kernels(program: ExportedProgram, is_on_cpu: Callable[[Node], object]) -> None:
    """Rewrites each `dequantize` and `round_to_grid` that runs on the CPU, in place."""

    def needs_cpu_kernel(node: Node) -> bool:
        if aten_op(node) not in (dequantize, round_to_grid):
            return False
        return bool(is_on_cpu(node) or (is_quantized_weight(node) and is_on_cpu(*node.users)))

    nodes = list(filter(needs_cpu_kernel, program.graph.nodes))
    if not nodes:
        return
    editor = Editor(program)
    # The int4 values with their nibbles swapped, by the id of the original, so that tied weights stay tied.
    swapped: dict[int, torch.Tensor] = {}
    for node in nodes:
        if packed := packed_in(node, editor.constants):
            _lower_dequantize(editor, node, packed, swapped)
        else:
            _lower_round_to_grid(editor, node)
    for node in [node for node in editor.constants if not node.users]:
        editor.erase(node)
    editor.commit()


def _lower_round_to_grid(editor: Editor, node: Node) -> None:
    x, scale, zero, low, high = arguments(node).values()
    dtype = next(
        dtype
        for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32)
        if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max
    )
    parameters = (scale, zero, low, high, dtype)
    operators = quantized_operators()
    integers = editor.call(node, operators.quantize_per_tensor.default, x, *parameters)
    editor.replace(node, editor.call(node, operators.dequantize_per_tensor.default, integers, *parameters))


def _lower_dequantize(editor: Editor, node: Node, packed: Packed, swapped: dict[int, torch.Tensor]) -> None:
    """Dequantizes with the embedding kernels: only the rows that an embedding looks up, or else all rows."""
    layer = layer_using(node, *node.users) if is_quantized_weight(node) else None
    embedding = layer if layer and layer.kind is LayerKind.EMBEDDING and not packed.is_transposed else None
    replaced = embedding.call if embedding else node
    dtype = node.meta["val"].dtype

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        return editor.call(replaced, op, *args, **kwargs)

    values, scales, zeros = node.args[:3]
    indices = embedding.input if embedding else None
    if packed.bits == 16:
        rows: Any = call(aten.embedding.default, values, indices) if indices else values
    else:
        if indices is None:
            indices = editor.add_constant(torch.arange(packed.shape[0]), f"{node.name}_rows")
        elif indices.meta["val"].dtype != torch.int64:
            indices = call(aten._to_copy.default, indices, dtype=torch.int64)
        if packed.bits == 8:
            kernel = quantized_operators().embedding_byte.default
            limits = (-128, 127)
        else:
            kernel = quantized_operators().embedding_4bit.default
            limits = (-8, 7)
            # This kernel expects the first of two integers in the high nibble.
            if id(packed.values) not in swapped:
                swapped[id(packed.values)] = packed.values << 4 | packed.values >> 4
            values = editor.constant_for(swapped[id(packed.values)], f"{node.name}_values")
        rows = call(kernel, values, scales, zeros, *limits, indices)
    width = math.prod(packed.shape[1:])
    if rows.meta["val"].shape[-1] != width:
        rows = call(aten.slice_copy.Tensor, rows, -1, 0, width)
    if rows.meta["val"].dtype != dtype or rows is values:
        rows = call(aten._to_copy.default, rows, dtype=dtype)
    if len(packed.shape) != 2:
        rows = call(aten.view.default, rows, list(packed.shape))
    if packed.is_transposed:
        rows = call(aten.permute_copy.default, rows, [1, 0, *range(2, len(packed.shape))])
    editor.replace(replaced, rows)
