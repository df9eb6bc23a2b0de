import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.encodings.layers import layer_reading
from ptekit.exir_ext.encodings.operators import add_small_weight
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.constant_folding import WIDENED
from ptekit.exir_ext.transforms.transform import Transform

_BYTES = (torch.int8, torch.uint8)
# Below this, the scales would outweigh the integers.
_LEAST_GROUP = 4
_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default, aten.numpy_T.default)
# The integers, the extents of a block that shares a scale, and the blocks' scales and zero points.
Blocks = tuple[torch.Tensor, Sequence[int], Any, Any]


def _along(integers: torch.Tensor, axis: int) -> list[int]:
    return [1 if at == axis % integers.dim() else size for at, size in enumerate(integers.shape)]


def _in_groups(integers: torch.Tensor, scales: torch.Tensor) -> list[int]:
    return [*[1] * (integers.dim() - 1), integers.numel() // scales.numel()]


# By the operator's name, since its library may not be loaded. Each takes the arguments in order.
_FORMS: dict[str, Callable[..., Blocks]] = {
    "torchao.dequantize_affine": lambda x, block, scales, zeros, *_: (x, block, scales, zeros),
    "quantized_decomposed.dequantize_per_tensor": lambda x, scale, zero, *_: (x, x.shape, scale, zero),
    "quantized_decomposed.dequantize_per_channel": (
        lambda x, scales, zeros, axis, *_: (x, _along(x, axis), scales, zeros)
    ),
    "quantized_decomposed.dequantize_per_channel_group": (
        lambda x, scales, zeros, *_: (x, _in_groups(x, scales), scales, zeros)
    ),
}


@Transform
def adopt_quantized_weights(editor: Editor) -> None:
    """The weights of torchao, of PT2E, and bytes that a layer reads as floats, become `ptekit::dequantize`.

    No CPU kernel has that operator: ptekit's partitioners rewrite those that they leave.
    """
    known: dict[Any, Packed | None] = {}
    for node in list(editor.graph.nodes) if editor.program.dialect != "EDGE" else ():
        if is_erased(node) or not node.all_input_nodes:
            continue
        name = library_name(node)
        is_constant = all(read in editor.constants for read in node.all_input_nodes)
        if is_constant and name.startswith(("torchao.quantize_", "quantized_decomposed.quantize_")):
            _compute_now(editor, node)
        elif is_constant and name in _FORMS and all(user.op != "output" for user in node.users):
            args = map_arg(tuple(arguments(node).values()), editor.constants.__getitem__)
            key = name, repr(map_arg(node.args, lambda read: id(editor.constants[read])))
            if key not in known:
                known[key] = _from_blocks(*_FORMS[name](*args))
            if packed := known[key]:
                _substitute(editor, node, packed)
            elif (widened := _compute_now(editor, node)).meta["val"].dim() > 1:
                widened.meta[WIDENED] = True
        elif editor.is_call(node, *CASTS) and node.meta["val"].is_floating_point():
            _adopt_cast(editor, node)


def library_name(node: Node) -> str:
    """`namespace.operator`, with no overload."""
    return str(getattr(aten_op(node), "overloadpacket", ""))


@torch.no_grad()
def _compute_now(editor: Editor, node: Node) -> Node:
    """For a float weight that is still to be quantized, a bias, and blocks that are no runs of a row."""
    args, kwargs = map_arg((node.args, node.kwargs), editor.constants.__getitem__)
    editor.replace(
        node, constant := editor.add_constant(aten_op(node)(*args, **kwargs).contiguous(), node.name)
    )
    return constant


def _from_blocks(integers: torch.Tensor, block: Sequence[int], scales: Any, zeros: Any) -> Packed | None:
    if integers.dim() < 2 or integers.dtype not in _BYTES or not integers.numel():
        return None
    counts = [size // extent for size, extent in zip(integers.shape, block, strict=True)]
    scales, zeros = (
        torch.as_tensor(0 if each is None else each)
        .detach()
        .float()
        .flatten()
        .expand(math.prod(counts))
        .view(counts)
        for each in (scales, zeros)
    )
    is_transposed = block[0] > block[1] == 1 < counts[1]
    integers, scales, zeros = (x.detach().transpose(0, int(is_transposed)) for x in (integers, scales, zeros))
    # After the first axis along which a block has several elements, it must have them all.
    inner = next(
        (at for at in range(1, integers.dim()) if scales.shape[at] < integers.shape[at]), integers.dim()
    )
    groups = scales[0].numel()
    if math.prod(scales.shape[inner + 1 :]) > 1 or (
        groups > 1 and integers[0].numel() < _LEAST_GROUP * groups
    ):
        return None
    if integers.dtype == torch.uint8 or (integers.min() >= 0 and 7 < integers.max() < 16):
        middle = 8 if integers.max() < 16 else 128
        integers, zeros = (integers - middle).view(torch.int8), zeros - middle
    scales, zeros = (x.flatten(1).repeat_interleave(len(integers) // len(x), dim=0) for x in (scales, zeros))
    return Packed.of_integers(integers, scales, zeros, is_transposed)


def _substitute(editor: Editor, node: Node, packed: Packed) -> None:
    """Each reader gets a `dequantize` of its own, which takes in the casts and transposes on the way."""
    for reader in list(node.users):
        is_inner = all(user.op != "output" for user in reader.users)
        if not reader.users and aten_op(reader) is aten._assert_tensor_metadata.default:
            editor.erase(reader)
        elif is_inner and _is_transpose(editor, reader):
            _substitute(editor, reader, replace(packed, is_transposed=not packed.is_transposed))
        elif (
            is_inner and editor.is_call(reader, *CASTS) and reader.meta["val"].dtype == node.meta["val"].dtype
        ):
            _substitute(editor, reader, packed)
        else:
            reader.replace_input_with(node, add_small_weight(editor, reader, packed, node.meta["val"].dtype))
    if not is_erased(node):
        editor.erase(node)


def _is_transpose(editor: Editor, node: Node) -> bool:
    if not editor.is_call(node, *_TRANSPOSES) or node.meta["val"].dim() != 2:
        return False
    args = arguments(node)
    return [axis % 2 for axis in args.get("dims", [1, 0])] == [1, 0] and (
        args.get("dim0", 0) - args.get("dim1", 1)
    ) % 2 == 1


def _adopt_cast(editor: Editor, cast: Node) -> None:
    """`bytes.float()` or `bytes.float() * scales`, as the weight of layers."""
    integers = editor.viewed_constant(first_input(cast))
    if integers is None or integers.dtype not in _BYTES or integers.dim() < 2:
        return
    last, scales = cast, torch.ones(())
    if len(cast.users) == 1 and editor.is_call(product := next(iter(cast.users)), aten.mul.Tensor):
        other: Any = product.args[product.args[0] is cast]
        factor = editor.viewed_constant(other) if isinstance(other, Node) else torch.tensor(other)
        if factor is None or product.meta["val"].shape != integers.shape:
            return
        last, scales = product, factor
    if not (layers := _layers_after(editor, last)):
        return
    if scales.numel() == 1 and layers[0]:
        # With one scale for all, the rows may as well be the layer's outputs.
        scales = scales.reshape(1).expand(integers.shape[1]).view(1, -1, *[1] * (integers.dim() - 2))
    scales = scales.reshape((1,) * (integers.dim() - scales.dim()) + scales.shape)
    block = [size // count for size, count in zip(integers.shape, scales.shape, strict=True)]
    if packed := _from_blocks(integers, block, scales, None):
        _substitute(editor, last, packed)


def _layers_after(editor: Editor, weight: Node) -> list[bool]:
    """For each layer that reads it, whether its outputs are second. Nothing, if anything else reads it."""
    found = []
    for reader in weight.users:
        if layer := layer_reading(weight, reader):
            found.append(layer.is_transposed)
        elif _is_transpose(editor, reader) and (after := _layers_after(editor, reader)):
            found += [not each for each in after]
        elif aten_op(reader) is not aten._assert_tensor_metadata.default:
            return []
    return found
