"""Pads a delegate's operands where a data-dependent size is 0, and crops its results again.

`partition/empty_tensors.py` says why, and which calls that is right for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from ptekit.exir_ext.graph.data_sizes import SizeCalls
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.partition.empty_tensors import EmptyCase
from ptekit.exir_ext.safeguards.cpu_calls import keep_on_cpu
from ptekit.exir_ext.torch_internals import Max

_REASON = "it keeps an empty tensor from the delegate (torch._check(n >= 1) avoids it)"


def avoid_empty_operands(editor: Editor, delegate: Node, cases: Sequence[EmptyCase]) -> None:
    """Makes a delegate's call run at size 1 in each of these cases."""
    raised = _raised_symbols(cases)
    sizes = SizeCalls(editor, before=delegate)
    for operand in delegate.all_input_nodes:
        value: Any = operand.meta.get("val")
        if _changes(value, raised):
            delegate.replace_input_with(operand, sizes.compute(value.node.expr.xreplace(raised)))
        elif any(_changes(size, raised) for size in getattr(value, "shape", ())):
            amounts = []
            for size in reversed(value.shape):
                growth = size.node.expr.xreplace(raised) - size.node.expr if _changes(size, raised) else 0
                amounts += [0, sizes.compute(sympy.expand(growth))]
            padded = editor.call(delegate, aten.constant_pad_nd.default, operand, amounts)
            keep_on_cpu(padded, _REASON)
            delegate.replace_input_with(operand, padded)

    for result in list(delegate.users):
        users = list(result.users)
        following = result.next
        cropped = result
        for axis, size in enumerate(getattr(result.meta["val"], "shape", ())):
            if _changes(size, raised):
                cropped = editor.call(
                    following, aten.slice.Tensor, cropped, axis, 0, sizes.compute(size.node.expr)
                )
                cropped.meta = {**result.meta}
                keep_on_cpu(cropped, _REASON)
        for user in users:
            user.replace_input_with(result, cropped)


def _raised_symbols(cases: Sequence[EmptyCase]) -> dict[sympy.Symbol, sympy.Expr]:
    """Returns a formula for the first symbol of each case, which is 1 in that case and the same otherwise."""
    raised: dict[sympy.Symbol, sympy.Expr] = {}
    for first, *others in cases:
        rest = sympy.Add(*(raised.get(symbol, symbol) for symbol in others))
        raised[first] = Max(raised.get(first, first), 1 - rest)
    return raised


def _changes(size: Any, raised: Mapping[sympy.Symbol, sympy.Expr]) -> bool:
    return isinstance(size, torch.SymInt) and not raised.keys().isdisjoint(size.node.expr.free_symbols)
