"""Rewrites the quantized activations of torchao and PT2E models as fake quantization in floats."""

from typing import Any, cast

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.operators import round_to_grid
from ptekit.exir_ext.graph.decompose import inline, trace
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.torch_internals import is_erased, kernel_in_python
from ptekit.exir_ext.transforms.quantized_weights import has_constant_operands, library_name
from ptekit.exir_ext.transforms.transform import Transform
from ptekit.exir_ext.transforms.views import RESHAPES

_AFFINE = ("torchao.choose_qparams_affine", "torchao.quantize_affine", "torchao.dequantize_affine")
_QUANTIZED_DTYPES = (torch.int8, torch.uint8, torch.int16)
# The dtypes that hold every value of those exactly.
_WIDER_DTYPES = (torch.int32, torch.int64, torch.float32)
_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
# Adding this makes an int8 an unsigned byte.
_SHIFT = 128


@Transform
def adopt_quantized_activations(editor: Editor) -> None:
    """Computes activations that are quantized and then dequantized in floats, with the same rounding.

    PT2E's static pairs become `ptekit::round_to_grid`. torchao's operators are decomposed.
    """
    if editor.program.dialect == "EDGE":
        return
    for difference in editor.calls(aten.sub.Tensor):
        _remove_shift(editor, difference)
    # The casts of floats that are integral already, and in the range of their new dtype.
    exact_casts: set[Node] = set()
    for node in list(editor.graph.nodes):
        if is_erased(node):
            continue
        if str(aten_op(node)) == _DEQUANTIZE:
            _join_pair(editor, node)
        elif library_name(node) in _AFFINE and not has_constant_operands(editor, node):
            traced = trace(node, kernel_in_python(aten_op(node)), functional=True)
            for part in inline(editor, node, traced):
                if aten_op(part) in CASTS and part.meta["val"].dtype in _QUANTIZED_DTYPES:
                    exact_casts.add(part)
        elif editor.is_call(node, aten._int_mm.default):
            _multiply_in_floats(editor, node)
    if exact_casts:
        _bypass_exact_casts(editor, exact_casts)


def _bypass_exact_casts(editor: Editor, exact_casts: set[Node]) -> None:
    """Gives each call that would upcast the result of an exact cast the floats from before that cast."""
    for node in editor.calls(*CASTS, aten.add.Tensor, aten.sub.Tensor, aten.sym_size.int):
        # Arithmetic that gives floats casts its operands too.
        dtypes = _WIDER_DTYPES if aten_op(node) in CASTS else (torch.float32,)
        if aten_op(node) is aten.sym_size.int or node.meta["val"].dtype in dtypes:
            for operand in node.all_input_nodes:
                if floats := _before_exact_cast(editor, operand, exact_casts):
                    node.replace_input_with(operand, floats)


def _remove_shift(editor: Editor, difference: Node) -> None:
    """Replaces `_int_mm(x + 128, w) - 128 * w.sum(0)` by `_int_mm(x, w)`.

    torchao writes the former on processors that multiply unsigned bytes.
    """

    def operand_of(node: Any, *ops: Any, second: int | None = None) -> Any:
        """Returns a node's first operand if it calls one of `ops`, with this second operand if given."""
        matches = editor.is_call(node, *ops) and (second is None or node.args[1:] == (second,))
        return first_input(node) if matches else None

    matmul, correction = difference.args[:2]
    unsigned = operand_of(matmul, aten._int_mm.default)
    shifted = operand_of(unsigned, *CASTS)
    upcast = operand_of(shifted, aten.add.Tensor, second=_SHIFT)
    x = operand_of(upcast, *CASTS)
    sums = operand_of(correction, aten.mul.Tensor, second=_SHIFT)
    if x and x.meta["val"].dtype == torch.int8 and editor.is_call(sums, aten.sum.dim_IntList):
        weight = arguments(cast(Node, matmul))["mat2"]
        sums_the_columns = first_input(sums) is weight and list(arguments(sums)["dim"]) == [0]
        if sums_the_columns and not difference.kwargs:
            editor.replace(difference, editor.call(difference, aten._int_mm.default, x, weight))


def _join_pair(editor: Editor, node: Node) -> None:
    """Replaces a quantize and a dequantize with the same parameters by `round_to_grid`."""
    source = first_input(node)
    if str(aten_op(source)) != _QUANTIZE:
        return
    # Both take a tensor, and then the scale, the zero point and the two ends of the range.
    x, *grid = list(arguments(source).values())[:5]
    dequantized_grid = list(arguments(node).values())[1:5]
    if grid == dequantized_grid and x.meta["val"].dtype == node.meta["val"].dtype == torch.float32:
        rounded = editor.call(node, round_to_grid, x, *grid)
        absorb(rounded, source)
        editor.replace(node, rounded)


def _before_exact_cast(editor: Editor, node: Node, exact_casts: set[Node]) -> Node | None:
    """Returns the floats that `node` holds as integers, in its shape, if it comes from an exact cast."""
    if node in exact_casts:
        return first_input(node)
    if not editor.is_call(node, *RESHAPES):
        return None
    floats = _before_exact_cast(editor, first_input(node), exact_casts)
    if floats is None:
        return None
    op = aten.reshape.default if aten_op(node) is aten.view.default else aten_op(node)
    return editor.call(node, op, floats, *node.args[1:], **node.kwargs)


def _multiply_in_floats(editor: Editor, matmul: Node) -> None:
    """Computes an integer matmul in float32, if its result is only cast to floats anyway."""

    def as_floats(node: Any) -> Node:
        return editor.call(matmul, aten._to_copy.default, node, dtype=torch.float32)

    users = [user for user in matmul.users if aten_op(user) is not aten._assert_tensor_metadata.default]
    if all(aten_op(user) in CASTS and user.meta["val"].is_floating_point() for user in users):
        floats = editor.call(matmul, aten.mm.default, *map(as_floats, matmul.args))
        for user in users:
            user.replace_input_with(matmul, floats)
