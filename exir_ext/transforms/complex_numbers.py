import math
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

_PARTS = (aten.real.default, aten.imag.default)
_FOURIER = (aten.fft_fft.default, aten.fft_fft2.default, aten.fft_fftn.default)
# Each axis becomes products with two square matrices of its length.
_LONGEST_FOURIER = 1024


@Transform
def split_complex_numbers(editor: Editor) -> None:
    """Products and short Fourier transforms whose results are read as real numbers are computed in parts."""
    known: dict[Node, tuple[Node, Node]] = {}
    for node in editor.calls(aten.view_as_real.default, *_PARTS) if editor.program.dialect != "EDGE" else ():
        try:
            parts = _parts(editor, first_input(node), known)
        except Refusal:
            continue
        if aten_op(node) in _PARTS:
            node.replace_all_uses_with(parts[_PARTS.index(aten_op(node))])
            continue
        columns = [editor.call(node, aten.unsqueeze.default, part, -1) for part in parts]
        node.replace_all_uses_with(editor.call(node, aten.cat.default, columns, -1))


def _parts(editor: Editor, node: Node, known: dict[Node, tuple[Node, Node]]) -> tuple[Node, Node]:
    if node not in known:
        require(node.meta["val"].dtype == torch.complex64, "it is not in float32")
        real, imaginary = _new_parts(editor, node, known)
        known[node] = real, imaginary
    return known[node]


def _new_parts(editor: Editor, node: Node, known: dict[Node, tuple[Node, Node]]) -> list[Node]:
    def call(op: Any, *args: Any) -> Node:
        return editor.call(node, op, *args)

    def is_complex(arg: Any) -> bool:
        return arg.meta["val"].is_complex() if isinstance(arg, Node) else isinstance(arg, complex)

    if (value := editor.constants.get(node)) is not None:
        return [
            editor.add_constant(part.detach().contiguous(), node.name) for part in (value.real, value.imag)
        ]
    if editor.is_call(node, aten.view_as_complex.default):
        return [call(aten.select.int, first_input(node), -1, index) for index in range(2)]
    if editor.is_call(node, aten.polar.default):
        length, angle = node.args
        return [call(aten.mul.Tensor, length, call(op, angle)) for op in (aten.cos.default, aten.sin.default)]
    if editor.is_call(node, *_FOURIER):
        return _fourier_parts(editor, node, known)
    require(editor.is_call(node, *_MOVES, *CASTS, aten.mul.Tensor), "it has no real form")
    args: Any = node.args
    left, *others = sorted(args, key=is_complex, reverse=True) if aten_op(node) is aten.mul.Tensor else args
    require(
        isinstance(left, Node) and not any(isinstance(arg, complex) for arg in others),
        "it has a complex number",
    )
    a, b = _parts(editor, left, known)
    if aten_op(node) in CASTS:
        return [a, b]
    if aten_op(node) in _MOVES or not is_complex(others[0]):
        return [call(node.target, part, *others) for part in (a, b)]
    c, d = _parts(editor, others[0], known)
    ac, bd, ad, bc = (call(aten.mul.Tensor, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return [call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc)]


def _fourier_parts(editor: Editor, node: Node, known: dict[Node, tuple[Node, Node]]) -> list[Node]:
    def call(op: Any, *args: Any) -> Node:
        return editor.call(node, op, *args)

    x, given = first_input(node), arguments(node)
    shape, dim = x.meta["val"].shape, given["dim"]
    axes = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    require(not (given.get("n") or given.get("s") or given["norm"]), "it is resized or scaled")
    require(
        all(isinstance(shape[axis], int) and shape[axis] <= _LONGEST_FOURIER for axis in axes), "it is long"
    )
    a, b = (
        (x, call(aten.mul.Tensor, x, 0.0))
        if x.meta["val"].dtype == torch.float32
        else _parts(editor, x, known)
    )
    for axis in axes:
        steps = torch.arange(shape[axis], dtype=torch.float64)
        angles = -2 * math.pi / shape[axis] * steps.outer(steps)
        c, d = (editor.add_constant(part.float(), node.name) for part in (angles.cos(), angles.sin()))
        a, b = (call(aten.transpose.int, part, axis, -1) for part in (a, b))
        ac, bd, ad, bc = (call(aten.linear.default, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
        parts = call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc)
        a, b = (call(aten.transpose.int, part, axis, -1) for part in parts)
    return [a, b]
