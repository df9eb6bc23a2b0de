"""Recognizes the tanh approximation of GELU, however a model writes it out."""

import math
from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform

# A polynomial in x and t = tanh(...). It maps each pair of powers of x and t to its coefficient.
Polynomial = dict[tuple[int, int], float]

# The argument of tanh, and the whole function.
_TANH_ARGUMENT: Polynomial = {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar)
_MAX_DEPTH = 6


@Transform
def fuse_tanh_gelu(editor: Editor) -> None:
    """Replaces `x / 2 * (1 + tanh(√(2/π) * (x + 0.044715 * x³)))` by `gelu(x, approximate="tanh")`.

    Models write it in many ways, so both parts are expanded as polynomials, and their coefficients compared.
    """
    for tanh in editor.calls(aten.tanh.default):
        argument = first_input(tanh)
        for x in _upstream(editor, argument):
            if _equals(_expand(editor, argument, x), _TANH_ARGUMENT):
                _fuse(editor, x, tanh)
                break


def _fuse(editor: Editor, x: Node, tanh: Node) -> None:
    """Follows the only user of each call from `tanh` on, and replaces the first that completes a GELU."""
    steps = [tanh]
    while len(steps) < _MAX_DEPTH and len(steps[-1].users) == 1:
        (result,) = steps[-1].users
        steps.append(result)
        is_gelu = _equals(_expand(editor, result, x, tanh), _GELU)
        if is_gelu and result.meta["val"].dtype == x.meta["val"].dtype:
            fused = editor.call(result, aten.gelu.default, x, approximate="tanh")
            absorb(fused, *steps)
            editor.replace(result, fused)
            return


def _upstream(editor: Editor, node: Node) -> list[Node]:
    """Returns a node and those that it is computed from by arithmetic, nearest first."""
    reached = [node]
    for current in reached:
        if len(reached) < 2 * _MAX_DEPTH and editor.is_call(current, *_ARITHMETIC):
            reached += [operand for operand in current.all_input_nodes if operand not in reached]
    return reached


def _expand(
    editor: Editor, value: Any, x: Node, tanh: Node | None = None, depth: int = _MAX_DEPTH
) -> Polynomial | None:
    """Returns a value as a polynomial in `x` and `tanh`, or None if it is not one."""
    if isinstance(value, int | float):
        return {(0, 0): value}
    if value is x:
        return {(1, 0): 1}
    if value is tanh:
        return {(0, 1): 1}
    if not depth or not editor.is_call(value, *_ARITHMETIC):
        return None
    first, second, *alpha = arguments(value).values()
    left = _expand(editor, first, x, tanh, depth - 1)
    right = _expand(editor, second, x, tanh, depth - 1)
    if left is None or right is None or alpha not in ([], [1]):
        return None
    if editor.is_call(value, aten.add.Tensor):
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if editor.is_call(value, aten.mul.Tensor):
        return _product(left, right)
    if second == 2:
        return _product(left, left)
    if second == 3:
        return _product(left, _product(left, left))
    return None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (x_left, t_left), left_coefficient in left.items():
        for (x_right, t_right), right_coefficient in right.items():
            powers = (x_left + x_right, t_left + t_right)
            result[powers] = result.get(powers, 0) + left_coefficient * right_coefficient
    return result


def _equals(actual: Polynomial | None, wanted: Polynomial) -> bool:
    """Says whether two polynomials are equal, to the precision of float32."""
    if actual is None or actual.keys() != wanted.keys():
        return False
    return all(math.isclose(actual[powers], wanted[powers], rel_tol=1e-7) for powers in wanted)
