"""Turns the model's own assertions, such as `torch._check`, into checks. ExecuTorch would drop them."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import Checklist
from ptekit.exir_ext.checks.kinds import Holds
from ptekit.exir_ext.checks.terms import Inexpressible, Size, Term, apply
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.data_sizes import is_source
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import describe, file_and_line, source_line

_TENSOR_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)
_ITEMS = (aten._local_scalar_dense.default, aten.item.default)


def check_assertions(editor: Editor, checklist: Checklist) -> None:
    for node in list(editor.graph.nodes):
        if aten_op(node) in _TENSOR_ASSERTIONS:
            condition = apply(operator.ne, checklist.first_element(editor, first_input(node)), 0)
        elif aten_op(node) is aten._assert_scalar.default and not _is_implied(node.args[0]):
            try:
                condition = _term(editor, checklist, node.args[0])
            except Inexpressible as error:
                raise PtekitError(
                    f"ExecuTorch's runtime has no {error} with which to check {describe(node)}. "
                    "Write the condition otherwise, or leave out the checks with check_inputs=False"
                ) from None
        else:
            continue
        line = file_and_line(source_line(node))
        where = f" at {line}" if line else ""
        checklist.add(Holds(condition, f"the model's assertion{where} holds"))


def _is_implied(condition: Any) -> bool:
    """Says whether a condition is a constant, or only states that a size is not negative.

    Tracing asserts the latter of each size that depends on data.
    """
    if not isinstance(condition, Node):
        return True
    if condition.target is not operator.ge or condition.args[1] != 0:
        return False
    return aten_op(first_input(condition)) is aten.sym_size.int


def _term(editor: Editor, checklist: Checklist, number: Any) -> Any:
    """Translates a scalar node, a number or a list of them into terms.

    It follows the graph and not the node's formula, which tracing has simplified by this very assertion.
    """
    if isinstance(number, list | tuple):
        return [_term(editor, checklist, item) for item in number]
    if not isinstance(number, Node):
        return number
    if aten_op(number) in _ITEMS:
        element = checklist.first_element(editor, first_input(number))
        is_bool = first_input(number).meta["val"].dtype == torch.bool
        return apply(operator.eq, element, 1) if is_bool else element
    if aten_op(number) is aten.sym_size.int:
        return _size(editor, checklist, first_input(number), arguments(number)["dim"])
    return apply(number.target, *(_term(editor, checklist, arg) for arg in number.args))


def _size(editor: Editor, checklist: Checklist, tensor: Node, axis: int) -> Term:
    size = tensor.meta["val"].shape[axis]
    # Where a size first arises, its formula may be just what the model asserts of it.
    is_symbolic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols and not is_source(tensor)
    if is_symbolic and checklist.knows(size.node.expr):
        return checklist.term(size.node.expr)
    return Size(checklist.source(editor, tensor), axis % tensor.meta["val"].dim())
