"""Collects one method's checks, and translates its sizes and tensors into the terms that checks use."""

import operator

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from ptekit.exir_ext.checks.anchors import add_anchor
from ptekit.exir_ext.checks.kinds import Check
from ptekit.exir_ext.checks.terms import (
    Anchored,
    FirstElement,
    Input,
    Size,
    Source,
    Term,
    apply,
    from_formula,
)
from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, family, first_input
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.intervals.rules import is_cast
from ptekit.exir_ext.torch_internals import FloorDiv, as_python

# The results of these operators hold every element of the first operand, and nothing else.
_KEEPING_ALL = {
    *("alias", "clone", "contiguous", "detach", "expand", "expand_as", "broadcast_to", "repeat", "tile"),
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "permute", "transpose", "t", "numpy_T", "mT", "movedim"),
}


class Checklist:
    """One method's checks, while they are being gathered."""

    def __init__(self, program: ExportedProgram) -> None:
        self.checks: list[Check] = []
        self.domain = domain_of(program)
        # For each input's position, the interval in which the checks so far keep all its elements.
        self.input_intervals: dict[int, Interval] = {}
        self._symbols: dict[sympy.Symbol, Term] = {}
        self._anchors: dict[Node, Anchored] = {}
        for symbol, axis in InputAxes(program).axis_by_symbol.items():
            term: Term = Size(Input(axis.position), axis.number)
            if axis.formula != symbol:
                scale, _, offset = axis.affine
                term = apply(operator.floordiv, apply(operator.sub, term, offset), scale)
            self._symbols[symbol] = term

    def add(self, check: Check) -> None:
        if check not in self.checks:
            self.checks.append(check)

    def knows(self, formula: sympy.Basic) -> bool:
        """Says whether a formula follows from the inputs, with no tensor computed."""
        return formula.free_symbols <= self._symbols.keys()

    def term(self, formula: sympy.Basic) -> Term:
        return from_formula(formula, self._symbols)

    def source(self, editor: Editor, node: Node) -> Source:
        """Returns an input by its position. Any other tensor is anchored, and checked after the delegates."""
        position = input_position(editor, node)
        if position is not None:
            return Input(position)
        if node not in self._anchors:
            self._anchors[node] = Anchored(len(self._anchors))
            add_anchor(editor, node, self._anchors[node].number)
        return self._anchors[node]

    def first_element(self, editor: Editor, node: Node) -> Term:
        """Returns the term for a tensor's first element, in which a bool is 0 or 1."""
        origin = origin_of_first_element(node)
        if input_position(editor, origin) is None:
            origin = node
        if origin.meta["val"].dtype in (torch.float16, torch.bfloat16):
            # The runtime cannot take a number out of a 16-bit float tensor.
            output = editor.graph.output_node()
            origin = editor.call(output, aten._to_copy.default, origin, dtype=torch.float32)
        element = FirstElement(self.source(editor, origin))
        return apply(torch.sym_ite, element, 1, 0) if origin.meta["val"].dtype == torch.bool else element

    def symbol_for_first_element(self, editor: Editor, node: Node) -> sympy.Symbol | None:
        """Returns a symbol for the first element of an integer tensor, if an input holds that element."""
        origin = origin_of_first_element(node)
        position = input_position(editor, origin)
        if position is None or not is_integer(origin.meta["val"]):
            return None
        symbol = sympy.Symbol(origin.name, integer=True)
        self._symbols[symbol] = FirstElement(Input(position))
        return symbol

    def in_words(self, program: ExportedProgram, formula: sympy.Basic) -> str:
        """Writes a formula as the model's own code might, as in `x.shape[1] % 4 == 0`."""
        names = {}
        for symbol, axis in InputAxes(program).axis_by_symbol.items():
            size = sympy.Symbol(f"{axis.input.name}.shape[{axis.number}]", integer=True)
            scale, _, offset = axis.affine
            names[symbol] = size if axis.formula == symbol else FloorDiv(size - offset, scale)
        return as_python(formula.xreplace(names))


def input_position(editor: Editor, node: Node) -> int | None:
    """Returns a node's position among the user's inputs, or None if it is not one of them."""
    if node.op != "placeholder":
        return None
    inputs = [
        placeholder for placeholder, spec in editor.input_specs.items() if spec.kind == InputKind.USER_INPUT
    ]
    return inputs.index(node) if node in inputs else None


def has_one_element(node: Node) -> bool:
    """Says whether a tensor always has exactly one element."""
    return all(isinstance(size, int) and size == 1 for size in node.meta["val"].shape)


def keeps_all_elements(node: Node) -> bool:
    """Says whether a call's result has the same set of values as its first operand."""
    if is_cast(node):
        source = first_input(node).meta["val"]
        result = node.meta["val"]
        return is_integer(source) and is_integer(result) and result.dtype in (source.dtype, torch.int64)
    return family(node) in _KEEPING_ALL and "dtype" not in arguments(node)


def origin_of_elements(node: Node) -> Node:
    """Returns the earliest tensor that has the same set of values as this one."""
    while keeps_all_elements(node):
        node = first_input(node)
    return node


def origin_of_first_element(node: Node) -> Node:
    """Returns the earliest tensor that has the same first element as this one."""
    while True:
        op = aten_op(node)
        selects_first = op is aten.select.int and arguments(node)["index"] == 0
        slices_from_start = op is aten.slice.Tensor and arguments(node)["start"] in (0, None)
        if not (selects_first or slices_from_start or keeps_all_elements(node)):
            return node
        node = first_input(node)
