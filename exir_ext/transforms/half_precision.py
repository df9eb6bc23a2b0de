"""Upcasts a float16 or bfloat16 model's computation to float32."""

from collections.abc import Hashable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from ptekit.exir_ext.encodings.layers import layer_using
from ptekit.exir_ext.encodings.operators import add_quantized_weight, dequantize
from ptekit.exir_ext.encodings.packed import Packed, survives_in_fp16, transposed_if
from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import (
    CASTS,
    arguments,
    aten,
    aten_op,
    first_input,
    result_index,
    set_arguments,
)
from ptekit.exir_ext.graph.programs import depends_on_data, tensors_of
from ptekit.exir_ext.graph.provenance import approximate
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.transform import Transform

_LOW_PRECISION = (torch.float16, torch.bfloat16)
_UNROUNDED = "it is computed in float32, where eager rounds to 16 bits"
# The results of these operators depend on the dtype itself, or on where the elements lie in memory.
_DTYPE_SPECIFIC = (aten.view.dtype, aten.nan_to_num.default, aten.nextafter.default, aten.as_strided.default)
_COMPARISONS = (
    aten.eq.Scalar,
    aten.ne.Scalar,
    aten.lt.Scalar,
    aten.le.Scalar,
    aten.gt.Scalar,
    aten.ge.Scalar,
)


@Transform
def compute_in_float32(editor: Editor) -> None:
    """Replaces calls on float16 and bfloat16 by calls on float32.

    Inputs, outputs and state keep their dtypes. The weights of layers stay in 16 bits, under
    `ptekit::dequantize`.
    """
    if editor.program.dialect == "EDGE":
        return
    upcaster = _Upcaster(editor)
    for node in list(editor.graph.nodes):
        if not is_erased(node) and _can_upcast(node):
            upcaster.upcast(node)


def _is_16_bit(node: Any) -> bool:
    return isinstance(node, Node) and any(tensor.dtype in _LOW_PRECISION for tensor in tensors_of(node))


def _can_upcast(node: Node) -> bool:
    op = aten_op(node)
    return (
        isinstance(op, OpOverload)
        and any(map(_is_16_bit, (node, *node.all_input_nodes)))
        and (op.namespace == "aten" or op is dequantize)
        and op not in _DTYPE_SPECIFIC
        and PINNED not in node.meta
        and node.meta.get("val") is not None
        and not depends_on_data(node)
        and not node.meta.get("unbacked_bindings")
    )


class _Upcaster:
    """Upcasts calls one at a time, in the graph's order."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        # The float32 version of each 16-bit value.
        self._upcast: dict[Node, Node] = {}
        # The casts that were inserted after upcast calls, as opposed to the model's own casts.
        self._downcasts: set[Node] = set()
        # Tied weights share one packed copy.
        self._packed: dict[Hashable, Packed] = {}

    def upcast(self, node: Node) -> None:
        editor = self._editor
        op = aten_op(node)
        # The model's own casts stay, so that a round trip through 16 bits still rounds.
        if op in CASTS and first_input(node) not in self._downcasts:
            source = first_input(node)
            if source.meta["val"].dtype == torch.float32:
                self._upcast[node] = source
                return
            if node.meta["val"].dtype == torch.float32:
                return

        def upcast_argument(arg: Any) -> Any:
            if _is_16_bit(arg) and op is not dequantize:
                return self._upcast_operand(arg, node)
            return torch.float32 if isinstance(arg, torch.dtype) and arg in _LOW_PRECISION else arg

        _round_compared_number(node)
        args, kwargs = map_aggregate((node.args, node.kwargs), upcast_argument)
        in_float32 = editor.call(node, op, *args, **kwargs)
        # A float32 model's weight may be stored in fp16, and decoding that is exact.
        if op is not dequantize or _is_16_bit(node):
            approximate(in_float32, _UNROUNDED)
        if not isinstance(node.meta["val"], list | tuple):
            self._replace_result(node, in_float32)
            return
        for item in list(node.users):
            self._replace_result(item, editor.call(item, item.target, in_float32, result_index(item)))

    def _replace_result(self, old: Node, in_float32: Node) -> None:
        """Gives the users of `old` the new result in their dtype. Users that are upcast skip the cast."""
        if _is_16_bit(old):
            downcast = self._editor.call(old, aten._to_copy.default, in_float32, dtype=old.meta["val"].dtype)
            self._upcast[downcast] = in_float32
            self._downcasts.add(downcast)
            self._editor.replace(old, downcast)
        else:
            self._editor.replace(old, in_float32)

    def _upcast_operand(self, node: Node, user: Node) -> Node:
        editor = self._editor
        value = editor.constants.get(node)
        layer = None if value is None else layer_using(node, user)
        if value is not None and layer and survives_in_fp16(value):
            key = value.data_ptr(), value.shape, value.stride(), layer.is_transposed
            if key not in self._packed:
                rows = transposed_if(layer.is_transposed, value)
                self._packed[key] = Packed.of_fp16(rows, layer.is_transposed)
            return add_quantized_weight(editor, user, self._packed[key], torch.float32)
        if node not in self._upcast or is_erased(self._upcast[node]):
            if value is not None:
                self._upcast[node] = editor.add_constant(value.detach().float(), node.name)
            else:
                self._upcast[node] = editor.call(user, aten._to_copy.default, node, dtype=torch.float32)
        return self._upcast[node]


def _round_compared_number(node: Node) -> None:
    """Rounds the number in a comparison to 16 bits, as eager does, so that an fp16 0.1 equals 0.1."""
    args = arguments(node)
    if aten_op(node) in _COMPARISONS and isinstance(args["other"], int | float):
        set_arguments(node, other=float(torch.tensor(args["other"], dtype=args["self"].meta["val"].dtype)))
