"""Writes what no backend takes in terms of ExecuTorch's quantized kernels. Weights stay small."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import LayerKind, layer_reading
from ptekit.exir_ext.encodings.operators import dequantize, is_small_weight, packed_in, round_to_grid
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.executorch_internals import quantized_operators
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op


def use_quantized_kernels(program: ExportedProgram, is_on_cpu: Callable[[Node], object]) -> None:
    nodes = [node for node in program.graph.nodes if aten_op(node) in (dequantize, round_to_grid)]
    nodes = [node for node in nodes if is_on_cpu(node) or (is_small_weight(node) and is_on_cpu(*node.users))]
    if not nodes:
        return
    editor, swapped = Editor(program), dict[int, torch.Tensor]()
    for node in nodes:
        if packed := packed_in(node, editor.constants):
            _decode(editor, node, packed, swapped)
        else:
            _round(editor, node)
    for node in [node for node in editor.constants if not node.users]:
        editor.erase(node)
    editor.commit()


def _round(editor: Editor, node: Node) -> None:
    x, *grid = arguments(node).values()
    low, high = grid[2:]
    dtypes = (torch.int8, torch.uint8, torch.int16, torch.int32)
    dtype = next(each for each in dtypes if torch.iinfo(each).min <= low and high <= torch.iinfo(each).max)
    integers = editor.call(node, quantized_operators().quantize_per_tensor.default, x, *grid, dtype)
    editor.replace(
        node, editor.call(node, quantized_operators().dequantize_per_tensor.default, integers, *grid, dtype)
    )


def _decode(editor: Editor, node: Node, packed: Packed, swapped: dict[int, torch.Tensor]) -> None:
    """The embedding kernels decode rows: those that an embedding asks for, or else all."""
    layer = layer_reading(node, *node.users) if is_small_weight(node) else None
    is_table = layer and layer.kind is LayerKind.TABLE and not packed.is_transposed
    last, dtype = layer.call if layer and is_table else node, node.meta["val"].dtype

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        return editor.call(last, op, *args, **kwargs)

    values, scales, zeros = node.args[:3]
    indices = layer.input if layer and is_table else None
    if packed.bits == 16:
        rows: Any = call(aten.embedding.default, values, indices) if indices else values
    else:
        if indices is None:
            indices = editor.add_constant(torch.arange(packed.shape[0]), f"{node.name}_rows")
        elif indices.meta["val"].dtype != torch.int64:
            indices = call(aten._to_copy.default, indices, dtype=torch.int64)
        kernel, ends = quantized_operators().embedding_byte.default, (-128, 127)
        if packed.bits == 4:
            # This kernel has the first of two integers in the high half.
            if id(packed.values) not in swapped:
                swapped[id(packed.values)] = packed.values << 4 | packed.values >> 4
            values = editor.constant_for(swapped[id(packed.values)], f"{node.name}_values")
            kernel, ends = quantized_operators().embedding_4bit.default, (-8, 7)
        rows = call(kernel, values, scales, zeros, *ends, indices)
    if rows.meta["val"].shape[-1] != (width := math.prod(packed.shape[1:])):
        rows = call(aten.slice_copy.Tensor, rows, -1, 0, width)
    if rows.meta["val"].dtype != dtype or rows is values:
        rows = call(aten._to_copy.default, rows, dtype=dtype)
    if len(packed.shape) != 2:
        rows = call(aten.view.default, rows, list(packed.shape))
    if packed.is_transposed:
        rows = call(aten.permute_copy.default, rows, [1, 0, *range(2, len(packed.shape))])
    editor.replace(last, rows)
