"""Rewrites complex arithmetic as real arithmetic on the real and imaginary parts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, first_input
from ptekit.exir_ext.transforms.transform import Transform
from ptekit.exir_ext.transforms.views import RESHAPES
from ptekit.exir_ext.verdict import Refusal, require

_MOVES = (
    *RESHAPES,
    aten.slice.Tensor,
    aten.select.int,
    aten.transpose.int,
    aten.permute.default,
    aten.index.Tensor,
)

_FOURIER = (aten.fft_fft.default, aten.fft_fft2.default, aten.fft_fftn.default)
# Each axis of a Fourier transform becomes matmuls with two square matrices of that axis's length.
_LONGEST_FOURIER = 1024

# The real and the imaginary part of each complex node that has been split.
_Splits = dict[Node, tuple[Node, Node]]


@Transform
def split_complex_numbers(editor: Editor) -> None:
    """Computes complex products and short Fourier transforms in real numbers, if they are used as such."""
    if editor.program.dialect == "EDGE":
        return
    splits: _Splits = {}
    for node in editor.calls(aten.view_as_real.default, aten.real.default, aten.imag.default):
        try:
            real, imaginary = _parts(editor, first_input(node), splits)
        except Refusal:
            continue
        if aten_op(node) is aten.real.default:
            node.replace_all_uses_with(real)
        elif aten_op(node) is aten.imag.default:
            node.replace_all_uses_with(imaginary)
        else:
            columns = [editor.call(node, aten.unsqueeze.default, part, -1) for part in (real, imaginary)]
            node.replace_all_uses_with(editor.call(node, aten.cat.default, columns, -1))


def _parts(editor: Editor, node: Node, splits: _Splits) -> tuple[Node, Node]:
    """Returns a complex node's real and imaginary parts, or raises Refusal if it cannot be split."""
    if node not in splits:
        require(node.meta["val"].dtype == torch.complex64, "it is not in float32")
        real, imaginary = _new_parts(editor, node, splits)
        splits[node] = real, imaginary
    return splits[node]


def _new_parts(editor: Editor, node: Node, splits: _Splits) -> Sequence[Node]:
    call = partial(editor.call, node)
    if node in editor.constants:
        value = editor.constants[node]
        return [
            editor.add_constant(part.detach().contiguous(), node.name) for part in (value.real, value.imag)
        ]
    if editor.is_call(node, aten.view_as_complex.default):
        return [call(aten.select.int, first_input(node), -1, index) for index in range(2)]
    if editor.is_call(node, aten.polar.default):
        length, angle = node.args
        return [call(aten.mul.Tensor, length, call(op, angle)) for op in (aten.cos.default, aten.sin.default)]
    if editor.is_call(node, *_FOURIER):
        return _fourier_parts(editor, node, splits)
    require(editor.is_call(node, *_MOVES, *CASTS, aten.mul.Tensor), "it has no real decomposition")
    args: Any = node.args
    if aten_op(node) is aten.mul.Tensor:
        # The complex operand goes first.
        args = sorted(args, key=_is_complex, reverse=True)
    first, *others = args
    has_complex_number = any(isinstance(arg, complex) for arg in others)
    require(isinstance(first, Node) and not has_complex_number, "it has a complex number")
    parts = _parts(editor, first, splits)
    if aten_op(node) in CASTS:
        return parts
    if aten_op(node) in _MOVES or not _is_complex(others[0]):
        return [call(node.target, part, *others) for part in parts]
    return _complex_product(call, aten.mul.Tensor, parts, _parts(editor, others[0], splits))


def _is_complex(arg: Any) -> bool:
    return arg.meta["val"].is_complex() if isinstance(arg, Node) else isinstance(arg, complex)


def _complex_product(
    call: Callable[..., Node], multiply: Any, left: Sequence[Node], right: Sequence[Node]
) -> list[Node]:
    """Computes (a + bi)(c + di) = (ac - bd) + (ad + bc)i, with `multiply` for each real product."""
    a, b = left
    c, d = right
    ac, bd, ad, bc = (call(multiply, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return [call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc)]


def _fourier_parts(editor: Editor, node: Node, splits: _Splits) -> Sequence[Node]:
    """Multiplies by the DFT matrix along each transformed axis."""
    call = partial(editor.call, node)
    x = first_input(node)
    args = arguments(node)
    shape = x.meta["val"].shape
    axes = range(len(shape)) if args["dim"] is None else args["dim"]
    if isinstance(axes, int):
        axes = [axes]
    require(not (args.get("n") or args.get("s") or args["norm"]), "it is resized or scaled")
    is_short = all(isinstance(shape[axis], int) and shape[axis] <= _LONGEST_FOURIER for axis in axes)
    require(is_short, "it is long")
    parts: Sequence[Node]
    if x.meta["val"].dtype == torch.float32:
        parts = x, call(aten.mul.Tensor, x, 0.0)
    else:
        parts = _parts(editor, x, splits)
    for axis in axes:
        steps = torch.arange(shape[axis], dtype=torch.float64)
        angles = -2 * math.pi / shape[axis] * steps.outer(steps)
        matrix = [editor.add_constant(part.float(), node.name) for part in (angles.cos(), angles.sin())]
        parts = [call(aten.transpose.int, part, axis, -1) for part in parts]
        parts = _complex_product(call, aten.linear.default, parts, matrix)
        parts = [call(aten.transpose.int, part, axis, -1) for part in parts]
    return parts
