"""Lowers the quantization operators that run on the CPU.

A wrapped backend claims those that it has kernels for, and gets its other weights decoded at export. The
rest go to ExecuTorch's quantized CPU kernels, whose weights stay quantized in the file.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_using
from ptekit.exir_ext.encodings.operators import dequantize, is_quantized_weight, packed_in, round_to_grid
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.executorch_internals import quantized_operators
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.programs import constants
from ptekit.exir_ext.graph.provenance import add_note, mark, marked

_CLAIMED = "ptekit_claimed"
_REENCODED = "ptekit_reencoded"
_QUANTIZING_LIBRARIES = ("torchao.", "quantized_decomposed.")


def is_quantized(program: ExportedProgram) -> bool:
    """Says whether a program has quantization operators, of ptekit, torchao or PT2E, or weights in bytes."""
    if any(
        weight.dtype in (torch.int8, torch.uint8) and weight.dim() > 1
        for weight in constants(program).values()
    ):
        return True
    ops = set(map(aten_op, program.graph.nodes))
    return any(op in (dequantize, round_to_grid) or str(op).startswith(_QUANTIZING_LIBRARIES) for op in ops)


def claim(node: Node) -> None:
    """Promises that a wrapped backend will take a call which has no CPU kernel, so it must stay as it is."""
    # A derived node inherits the mark, but not the operator.
    mark(node, _CLAIMED, str(aten_op(node)))


def is_claimed(node: Node) -> bool:
    return marked(node, _CLAIMED) == str(aten_op(node))


def decode_weights(program: ExportedProgram, is_on_cpu: Callable[[Node], object]) -> None:
    """Replaces the unclaimed quantized weights of CPU calls by floats, so that no call has to decode them.

    An embedding keeps its table, since it decodes only the rows that it looks up.
    """
    editor = Editor(program)
    for node in list(program.graph.nodes):
        packed = packed_in(node, editor.constants)
        if packed is None or is_claimed(node) or _embedding_of(node, packed):
            continue
        if all(user.op == "output" or is_on_cpu(user) for user in node.users):
            dtype = node.meta["val"].dtype
            for user in node.users:
                if not marked(user, _REENCODED):
                    add_note(
                        user,
                        f"no CPU kernel takes its weight in {packed.encoding}, so that is stored as floats",
                    )
            editor.replace(node, editor.add_constant(packed.decode().to(dtype).contiguous(), node.name))
    _drop_unused_constants(editor)


def mark_reencoded(layer: Node) -> None:
    """Promises that a wrapped backend, which needs a layer's weight as floats, will quantize that again."""
    mark(layer, _REENCODED, "yes")


def use_quantized_kernels(program: ExportedProgram, is_on_cpu: Callable[[Node], object]) -> None:
    """Rewrites each `dequantize` and `round_to_grid` that runs on the CPU, in place."""

    def needs_cpu_kernel(node: Node) -> bool:
        if aten_op(node) not in (dequantize, round_to_grid) or is_claimed(node):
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
    _drop_unused_constants(editor)


def _embedding_of(node: Node, packed: Packed) -> Layer | None:
    """Returns the embedding that looks up rows of a `dequantize`, if that is its only user."""
    layer = layer_using(node, *node.users) if is_quantized_weight(node) else None
    return layer if layer and layer.kind is LayerKind.EMBEDDING and not packed.is_transposed else None


def _drop_unused_constants(editor: Editor) -> None:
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
    embedding = _embedding_of(node, packed)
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
