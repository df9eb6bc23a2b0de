import math
from typing import Any

from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, first_input
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform

# In x and t = tanh(...): a coefficient for each pair of powers.
Polynomial = dict[tuple[int, int], float]

_INSIDE: Polynomial = {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}
_OUTSIDE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar)
_DEEPEST = 6


@Transform
def fuse_tanh_gelu(editor: Editor) -> None:
    """`x / 2 * (1 + tanh(√(2/π) * (x + 0.044715 * x³)))` becomes `gelu(x, approximate="tanh")`.

    Models spell it in many ways, so both parts are multiplied out, and their coefficients compared.
    """
    for tanh in editor.calls(aten.tanh.default):
        inside = first_input(tanh)
        x = next((x for x in _upstream(editor, inside) if _equals(_expand(editor, inside, x), _INSIDE)), None)
        steps = [tanh]
        while x is not None and len(steps) < _DEEPEST and len(steps[-1].users) == 1:
            steps.append(result := next(iter(steps[-1].users)))
            if (
                _equals(_expand(editor, result, x, tanh), _OUTSIDE)
                and result.meta["val"].dtype == x.meta["val"].dtype
            ):
                fused = editor.call(result, aten.gelu.default, x, approximate="tanh")
                absorb(fused, *steps)
                editor.replace(result, fused)
                break


def _upstream(editor: Editor, node: Node) -> list[Node]:
    """The nodes that arithmetic leads back to."""
    found = [node]
    for each in found:
        if len(found) < 2 * _DEEPEST and editor.is_call(each, *_ARITHMETIC):
            found += [read for read in each.all_input_nodes if read not in found]
    return found


def _expand(
    editor: Editor, value: Any, x: Node, tanh: Node | None = None, depth: int = _DEEPEST
) -> Polynomial | None:
    """None unless the value is a polynomial in `x` and `tanh`."""
    if isinstance(value, int | float):
        return {(0, 0): value}
    if value is x or value is tanh:
        return {(int(value is x), int(value is tanh)): 1}
    if not depth or not editor.is_call(value, *_ARITHMETIC):
        return None
    first, second, *alpha = arguments(value).values()
    left, right = (_expand(editor, each, x, tanh, depth - 1) for each in (first, second))
    if left is None or right is None or alpha not in ([], [1]):
        return None
    if editor.is_call(value, aten.add.Tensor):
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if editor.is_call(value, aten.mul.Tensor):
        return _product(left, right)
    return {2: _product(left, left), 3: _product(left, _product(left, left))}.get(second)


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (x_left, t_left), a in left.items():
        for (x_right, t_right), b in right.items():
            powers = (x_left + x_right, t_left + t_right)
            result[powers] = result.get(powers, 0) + a * b
    return result


def _equals(found: Polynomial | None, wanted: Polynomial) -> bool:
    """To the precision of float32."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=1e-7) for powers in wanted)
