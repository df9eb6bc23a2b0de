from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from ptekit.exir_ext.encodings.layers import layer_reading
from ptekit.exir_ext.encodings.operators import add_small_weight, dequantize
from ptekit.exir_ext.encodings.packed import Packed, survives_in_half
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

HALVES = (torch.float16, torch.bfloat16)
_UNROUNDED = "it is computed in float32, where eager rounds to 16 bits"
# Their results depend on the dtype itself, or on where the elements lie.
_BOUND_TO_DTYPE = (aten.view.dtype, aten.nan_to_num.default, aten.nextafter.default, aten.as_strided.default)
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
    """Calls on float16 and bfloat16 become calls on float32. Inputs, outputs and state keep their dtypes.

    The weights of layers stay in 16 bits, under `ptekit::dequantize`.
    """
    widener = _Widener(editor)
    for node in list(editor.graph.nodes) if editor.program.dialect != "EDGE" else ():
        if not is_erased(node) and _can_widen(node):
            widener.widen(node)


def _is_half(node: Any) -> bool:
    return isinstance(node, Node) and any(tensor.dtype in HALVES for tensor in tensors_of(node))


def _can_widen(node: Node) -> bool:
    op = aten_op(node)
    return (
        isinstance(op, OpOverload)
        and any(map(_is_half, (node, *node.all_input_nodes)))
        and (op.namespace == "aten" or op is dequantize)
        and op not in _BOUND_TO_DTYPE
        and PINNED not in node.meta
        and node.meta.get("val") is not None
        and not depends_on_data(node)
        and not node.meta.get("unbacked_bindings")
    )


class _Widener:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        # The float32 form of each 16-bit value.
        self._wide: dict[Node, Node] = {}
        # The casts that were put after widened calls, and are not the model's own.
        self._narrowings: set[Node] = set()
        self._packed: dict[Any, Packed] = {}

    def widen(self, node: Node) -> None:
        editor, op = self._editor, aten_op(node)
        # The model's own casts stay, so that one there and back still rounds.
        if op in CASTS and (source := first_input(node)) not in self._narrowings:
            if source.meta["val"].dtype == torch.float32:
                self._wide[node] = source
                return
            if node.meta["val"].dtype == torch.float32:
                return

        def widened(arg: Any) -> Any:
            if _is_half(arg) and op is not dequantize:
                return self._operand(arg, node)
            return torch.float32 if isinstance(arg, torch.dtype) and arg in HALVES else arg

        _round_compared_number(node)
        args, kwargs = map_aggregate((node.args, node.kwargs), widened)
        wide = editor.call(node, op, *args, **kwargs)
        approximate(wide, _UNROUNDED)
        if not isinstance(node.meta["val"], list | tuple):
            self._hand_over(node, wide)
            return
        for item in list(node.users):
            self._hand_over(item, editor.call(item, item.target, wide, result_index(item)))

    def _hand_over(self, old: Node, wide: Node) -> None:
        """Readers get `wide` rounded to their dtype. Those that are widened in turn look through that."""
        if _is_half(old):
            narrow = self._editor.call(old, aten._to_copy.default, wide, dtype=old.meta["val"].dtype)
            self._wide[narrow] = wide
            self._narrowings.add(narrow)
            self._editor.replace(old, narrow)
        else:
            self._editor.replace(old, wide)

    def _operand(self, node: Node, reader: Node) -> Node:
        editor, value = self._editor, self._editor.constants.get(node)
        if value is not None and (layer := layer_reading(node, reader)) and survives_in_half(value):
            key = value.data_ptr(), value.shape, value.stride(), layer.is_transposed
            if key not in self._packed:
                self._packed[key] = Packed.of_halves(
                    value.transpose(0, int(layer.is_transposed)), layer.is_transposed
                )
            return add_small_weight(editor, reader, self._packed[key], torch.float32)
        if node not in self._wide or is_erased(self._wide[node]):
            if value is not None:
                self._wide[node] = editor.add_constant(value.detach().float(), node.name)
            else:
                self._wide[node] = editor.call(reader, aten._to_copy.default, node, dtype=torch.float32)
        return self._wide[node]


def _round_compared_number(node: Node) -> None:
    """Eager does, so that a half which was set to 0.1 is equal to 0.1."""
    op, args = aten_op(node), arguments(node)
    if op in _COMPARISONS and isinstance(args["other"], int | float):
        set_arguments(node, other=float(torch.tensor(args["other"], dtype=args["self"].meta["val"].dtype)))
