"""Converts the weights that other tools have quantized to ptekit's one packing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.encodings.layers import layer_using
from ptekit.exir_ext.encodings.operators import add_quantized_weight
from ptekit.exir_ext.encodings.packed import Packed, transposed_if
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.constant_folding import WIDENED
from ptekit.exir_ext.transforms.transform import Transform

_BYTE_DTYPES = (torch.int8, torch.uint8)
# With fewer elements to a group, the scales would outweigh the integers.
_LEAST_GROUP = 4
_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default, aten.numpy_T.default)
# A quantized weight as its integers, the shape of a block that shares a scale, and the blocks' scales and
# zero points.
Blocks = tuple[torch.Tensor, Sequence[int], Any, Any]


def _channel_block(integers: torch.Tensor, axis: int) -> list[int]:
    return [1 if other == axis % integers.dim() else size for other, size in enumerate(integers.shape)]


def _group_block(integers: torch.Tensor, scales: torch.Tensor) -> list[int]:
    return [*[1] * (integers.dim() - 1), integers.numel() // scales.numel()]


# Converts the arguments of each dequantizing operator to Blocks. The key is the operator's name, since its
# library may not be loaded.
_TO_BLOCKS: dict[str, Callable[..., Blocks]] = {
    "torchao.dequantize_affine": lambda x, block, scales, zeros, *_: (x, block, scales, zeros),
    "quantized_decomposed.dequantize_per_tensor": lambda x, scale, zero, *_: (x, x.shape, scale, zero),
    "quantized_decomposed.dequantize_per_channel": (
        lambda x, scales, zeros, axis, *_: (x, _channel_block(x, axis), scales, zeros)
    ),
    "quantized_decomposed.dequantize_per_channel_group": (
        lambda x, scales, zeros, *_: (x, _group_block(x, scales), scales, zeros)
    ),
}


@Transform
def adopt_quantized_weights(editor: Editor) -> None:
    """Rewrites as `ptekit::dequantize` the weights of torchao and PT2E, and 8-bit weights cast to floats.

    No CPU kernel has that operator, so ptekit's partitioners rewrite those that they leave on the CPU.
    """
    if editor.program.dialect == "EDGE":
        return
    # Tied weights share one packed copy.
    converted: dict[tuple[str, str], Packed | None] = {}
    for node in list(editor.graph.nodes):
        if is_erased(node) or not node.all_input_nodes:
            continue
        name = library_name(node)
        is_constant = has_constant_operands(editor, node)
        if is_constant and name.startswith(("torchao.quantize_", "quantized_decomposed.quantize_")):
            _fold(editor, node)
        elif is_constant and name in _TO_BLOCKS and all(user.op != "output" for user in node.users):
            _adopt_dequantize(editor, node, converted)
        elif editor.is_call(node, *CASTS) and node.meta["val"].is_floating_point():
            _adopt_cast(editor, node)


def has_constant_operands(editor: Editor, node: Node) -> bool:
    return all(operand in editor.constants for operand in node.all_input_nodes)


def _adopt_dequantize(editor: Editor, node: Node, converted: dict[tuple[str, str], Packed | None]) -> None:
    name = library_name(node)
    key = name, repr(map_arg(node.args, lambda operand: id(editor.constants[operand])))
    if key not in converted:
        args = map_arg(tuple(arguments(node).values()), editor.constants.__getitem__)
        converted[key] = _from_blocks(*_TO_BLOCKS[name](*args))
    if packed := converted[key]:
        _replace_by_dequantize(editor, node, packed)
        return
    floats = _fold(editor, node)
    if floats.meta["val"].dim() > 1:
        floats.meta[WIDENED] = True


def library_name(node: Node) -> str:
    """Returns a call's operator as `namespace.operator`, with no overload."""
    return str(getattr(aten_op(node), "overloadpacket", ""))


@torch.no_grad()
def _fold(editor: Editor, node: Node) -> Node:
    """Replaces a call on constants by its value.

    That serves a float weight that is still to be quantized, a bias, and blocks that `Packed` cannot hold.
    """
    args, kwargs = map_arg((node.args, node.kwargs), editor.constants.__getitem__)
    constant = editor.add_constant(aten_op(node)(*args, **kwargs).contiguous(), node.name)
    editor.replace(node, constant)
    return constant


def _from_blocks(integers: torch.Tensor, block: Sequence[int], scales: Any, zeros: Any) -> Packed | None:
    """Packs a weight that is quantized in blocks, if each block is consecutive elements of its rows."""
    if integers.dim() < 2 or integers.dtype not in _BYTE_DTYPES or not integers.numel():
        return None
    block_counts = [size // extent for size, extent in zip(integers.shape, block, strict=True)]
    # Blocks that run down the columns become runs of a row in the transpose.
    is_transposed = block[0] > 1 and block[1] == 1 and block_counts[1] > 1
    integers = transposed_if(is_transposed, integers.detach())
    scales = transposed_if(is_transposed, _per_block(scales, block_counts))
    zeros = transposed_if(is_transposed, _per_block(zeros, block_counts))

    # After the first axis along which a block has several elements, it must span each axis whole.
    row_axes = range(1, integers.dim())
    first_shared = next(
        (axis for axis in row_axes if scales.shape[axis] < integers.shape[axis]), integers.dim()
    )
    if math.prod(scales.shape[first_shared + 1 :]) > 1:
        return None
    groups = scales[0].numel()
    if groups > 1 and integers[0].numel() < _LEAST_GROUP * groups:
        return None

    if integers.dtype == torch.uint8 or (integers.min() >= 0 and 7 < integers.max() < 16):
        # Unsigned values of 4 or 8 bits are made signed, and their zero points move with them.
        middle = 8 if integers.max() < 16 else 128
        integers = (integers - middle).view(torch.int8)
        zeros = zeros - middle
    rows_per_block = len(integers) // len(scales)
    scales = scales.flatten(1).repeat_interleave(rows_per_block, dim=0)
    zeros = zeros.flatten(1).repeat_interleave(rows_per_block, dim=0)
    return Packed.of_integers(integers, scales, zeros, is_transposed)


def _per_block(values: Any, block_counts: list[int]) -> torch.Tensor:
    """Returns scales or zero points, given as a tensor, a number or None, with one float for each block."""
    flat = torch.as_tensor(0 if values is None else values).detach().float().flatten()
    return flat.expand(math.prod(block_counts)).view(block_counts)


def _replace_by_dequantize(editor: Editor, node: Node, packed: Packed) -> None:
    """Gives each user a `dequantize` of its own, which absorbs the casts and transposes on the way."""
    for user in list(node.users):
        is_intermediate = all(user.op != "output" for user in user.users)
        is_no_op_cast = editor.is_call(user, *CASTS) and user.meta["val"].dtype == node.meta["val"].dtype
        if not user.users and aten_op(user) is aten._assert_tensor_metadata.default:
            editor.erase(user)
        elif is_intermediate and _is_transpose(editor, user):
            _replace_by_dequantize(editor, user, replace(packed, is_transposed=not packed.is_transposed))
        elif is_intermediate and is_no_op_cast:
            _replace_by_dequantize(editor, user, packed)
        else:
            user.replace_input_with(node, add_quantized_weight(editor, user, packed, node.meta["val"].dtype))
    if not is_erased(node):
        editor.erase(node)


def _is_transpose(editor: Editor, node: Node) -> bool:
    if not editor.is_call(node, *_TRANSPOSES) or node.meta["val"].dim() != 2:
        return False
    args = arguments(node)
    if "dims" in args:
        return [axis % 2 for axis in args["dims"]] == [1, 0]
    return args.get("dim0", 0) % 2 != args.get("dim1", 1) % 2


def _adopt_cast(editor: Editor, cast: Node) -> None:
    """Adopts `integers.float()` or `integers.float() * scales`, if only layers use it, as their weight."""
    integers = editor.viewed_constant(first_input(cast))
    if integers is None or integers.dtype not in _BYTE_DTYPES or integers.dim() < 2:
        return
    weight = cast
    scales = torch.ones(())
    users = list(cast.users)
    if len(users) == 1 and editor.is_call(users[0], aten.mul.Tensor):
        weight = users[0]
        other: Any = weight.args[1] if weight.args[0] is cast else weight.args[0]
        factor = editor.viewed_constant(other) if isinstance(other, Node) else torch.tensor(other)
        if factor is None or weight.meta["val"].shape != integers.shape:
            return
        scales = factor
    transpositions = _transposition_per_layer(editor, weight)
    if not transpositions:
        return
    if scales.numel() == 1 and transpositions[0]:
        # With a single scale either axis could give the rows, so they are made the layer's outputs.
        scales = scales.reshape(1).expand(integers.shape[1]).view(1, -1, *[1] * (integers.dim() - 2))
    scales = scales.reshape((1,) * (integers.dim() - scales.dim()) + scales.shape)
    block = [size // count for size, count in zip(integers.shape, scales.shape, strict=True)]
    if packed := _from_blocks(integers, block, scales, None):
        _replace_by_dequantize(editor, weight, packed)


def _transposition_per_layer(editor: Editor, weight: Node) -> list[bool]:
    """Says, for each layer that uses a weight, whether the weight has that layer's outputs second.

    The list is empty if anything but layers uses the weight.
    """
    transpositions = []
    for user in weight.users:
        if layer := layer_using(weight, user):
            transpositions.append(layer.is_transposed)
        elif _is_transpose(editor, user) and (after := _transposition_per_layer(editor, user)):
            transpositions += [not is_transposed for is_transposed in after]
        elif aten_op(user) is not aten._assert_tensor_metadata.default:
            return []
    return transpositions
