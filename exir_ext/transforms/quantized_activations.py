from typing import Any, cast

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.decompose import inline, trace
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.torch_internals import is_erased, kernel_in_python
from ptekit.exir_ext.transforms.quantized_weights import library_name
from ptekit.exir_ext.transforms.transform import Transform
from ptekit.exir_ext.transforms.views import RESHAPES

_AFFINE = ("torchao.choose_qparams_affine", "torchao.quantize_affine", "torchao.dequantize_affine")
_NARROW, _WIDE = (torch.int8, torch.uint8, torch.int16), (torch.int32, torch.int64, torch.float32)
_QUANTIZE, _DEQUANTIZE = (
    f"quantized_decomposed.{way}_per_tensor.default" for way in ("quantize", "dequantize")
)


@Transform
def adopt_quantized_activations(editor: Editor) -> None:
    """Activations that are quantized and read back are computed in floats, with the same rounding.

    PT2E's static pairs become `ptekit::round_to_grid`. torchao's operators become their definitions.
    """
    if editor.program.dialect == "EDGE":
        return
    for difference in editor.calls(aten.sub.Tensor):
        _remove_shift(editor, difference)
    # Casts of floats that are whole, and in the range of their new dtype.
    exact: set[Node] = set()
    for node in list(editor.graph.nodes):
        if is_erased(node):
            continue
        if str(aten_op(node)) == _DEQUANTIZE:
            _join_pair(editor, node)
        elif library_name(node) in _AFFINE and not all(
            read in editor.constants for read in node.all_input_nodes
        ):
            pieces = inline(editor, node, trace(node, kernel_in_python(aten_op(node)), functional=True))
            exact.update(
                each for each in pieces if aten_op(each) in CASTS and each.meta["val"].dtype in _NARROW
            )
        elif editor.is_call(node, aten._int_mm.default):
            _multiply_in_floats(editor, node, exact)
    for node in editor.calls(*CASTS, aten.add.Tensor, aten.sub.Tensor, aten.sym_size.int) if exact else ():
        # Arithmetic that gives floats casts its operands too.
        dtypes = _WIDE if aten_op(node) in CASTS else (torch.float32,)
        if aten_op(node) is aten.sym_size.int or node.meta["val"].dtype in dtypes:
            for read in node.all_input_nodes:
                if whole := _before_narrowing(editor, read, exact):
                    node.replace_input_with(read, whole)


def _remove_shift(editor: Editor, difference: Node) -> None:
    """On some processors torchao multiplies `x + 128` as unsigned bytes, and subtracts what that adds."""

    def operand(node: Any, *ops: Any, number: int | None = None) -> Any:
        is_it = editor.is_call(node, *ops) and (number is None or node.args[1:] == (number,))
        return first_input(node) if is_it else None

    product, surplus = difference.args[:2]
    shifted = operand(operand(product, aten._int_mm.default), *CASTS)
    x = operand(operand(shifted, aten.add.Tensor, number=128), *CASTS)
    sums = operand(surplus, aten.mul.Tensor, number=128)
    if x and x.meta["val"].dtype == torch.int8 and editor.is_call(sums, aten.sum.dim_IntList):
        weight = arguments(cast(Node, product))["mat2"]
        if (first_input(sums), list(arguments(sums)["dim"])) == (weight, [0]) and not difference.kwargs:
            editor.replace(difference, editor.call(difference, aten._int_mm.default, x, weight))


def _join_pair(editor: Editor, node: Node) -> None:
    source = first_input(node)
    if str(aten_op(source)) != _QUANTIZE:
        return
    (x, *grid), (_, *again) = (list(arguments(each).values())[:5] for each in (source, node))
    if grid == again and x.meta["val"].dtype == node.meta["val"].dtype == torch.float32:
        rounded = editor.call(node, round_to_grid, x, *grid)
        absorb(rounded, source)
        editor.replace(node, rounded)


def _before_narrowing(editor: Editor, node: Node, exact: set[Node]) -> Node | None:
    """The floats that `node` holds as integers, in its shape."""
    if node in exact:
        return first_input(node)
    if editor.is_call(node, *RESHAPES) and (whole := _before_narrowing(editor, first_input(node), exact)):
        return editor.call(
            node,
            aten.reshape.default if aten_op(node) is aten.view.default else aten_op(node),
            whole,
            *node.args[1:],
            **node.kwargs,
        )
    return None


def _multiply_in_floats(editor: Editor, product: Node, exact: set[Node]) -> None:
    """If it is read as floats, its sums need no more digits than those have."""

    def as_floats(node: Any) -> Node:
        return editor.call(product, aten._to_copy.default, node, dtype=torch.float32)

    readers = [user for user in product.users if aten_op(user) is not aten._assert_tensor_metadata.default]
    if all(aten_op(user) in CASTS and user.meta["val"].is_floating_point() for user in readers):
        floats = editor.call(product, aten.mm.default, *map(as_floats, product.args))
        for reader in readers:
            reader.replace_input_with(product, floats)
