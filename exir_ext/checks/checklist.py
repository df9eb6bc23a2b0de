"""One method's checks, while they are being found."""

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

# Their results hold every element of the first operand, and nothing else.
_KEEPING_ALL = {
    *("alias", "clone", "contiguous", "detach", "expand", "expand_as", "broadcast_to", "repeat", "tile"),
    *(
        "view",
        "_unsafe_view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
    ),
    *("permute", "transpose", "t", "numpy_T", "mT", "movedim"),
}


class Checklist:
    def __init__(self, program: ExportedProgram) -> None:
        self.checks: list[Check] = []
        self.domain = domain_of(program)
        # By position, what the checks so far ensure of all the elements of an input.
        self.input_intervals: dict[int, Interval] = {}
        self._symbols: dict[sympy.Symbol, Term] = {}
        self._anchors: dict[Node, Anchored] = {}
        for symbol, axis in InputAxes(program).homes.items():
            # PyTorch allows an input's size no other form than `scale * symbol + offset`.
            offset, multiple = axis.formula.as_coeff_Add()
            term: Term = Size(Input(axis.position), axis.number)
            if axis.formula != symbol:
                term = apply(
                    operator.floordiv, apply(operator.sub, term, int(offset)), int(multiple / symbol)
                )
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
        """Gives an input by its position. Any other tensor is anchored, to be checked after the delegates."""
        if (position := input_position(editor, node)) is not None:
            return Input(position)
        if node not in self._anchors:
            self._anchors[node] = Anchored(len(self._anchors))
            add_anchor(editor, node, self._anchors[node].number)
        return self._anchors[node]

    def first_element(self, editor: Editor, node: Node) -> Term:
        holder = holder_of_first_element(node)
        if input_position(editor, holder) is None:
            holder = node
        if holder.meta["val"].dtype in (torch.float16, torch.bfloat16):
            # The runtime cannot take a number out of those.
            holder = editor.call(
                editor.graph.output_node(), aten._to_copy.default, holder, dtype=torch.float32
            )
        element = FirstElement(self.source(editor, holder))
        return apply(torch.sym_ite, element, 1, 0) if holder.meta["val"].dtype == torch.bool else element

    def symbol_for_first_element(self, editor: Editor, node: Node) -> sympy.Symbol | None:
        """Gives a symbol for the first element of a tensor of integers, if that is an input's."""
        holder = holder_of_first_element(node)
        if (position := input_position(editor, holder)) is None or not is_integer(holder.meta["val"]):
            return None
        symbol = sympy.Symbol(holder.name, integer=True)
        self._symbols[symbol] = FirstElement(Input(position))
        return symbol

    def in_words(self, program: ExportedProgram, formula: sympy.Basic) -> str:
        """Writes a formula as the model's own code might, as in `x.shape[1] % 4 == 0`."""
        names = {}
        for symbol, axis in InputAxes(program).homes.items():
            size = sympy.Symbol(f"{axis.input.name}.shape[{axis.number}]", integer=True)
            offset, multiple = axis.formula.as_coeff_Add()
            names[symbol] = size if axis.formula == symbol else FloorDiv(size - offset, multiple / symbol)
        return as_python(formula.xreplace(names))


def input_position(editor: Editor, node: Node) -> int | None:
    if node.op != "placeholder":
        return None
    inputs = [each for each, spec in editor.input_specs.items() if spec.kind == InputKind.USER_INPUT]
    return inputs.index(node) if node in inputs else None


def is_single(node: Node) -> bool:
    """Says whether a tensor always has exactly one element."""
    return all(isinstance(size, int) and size == 1 for size in node.meta["val"].shape)


def keeps_all_elements(node: Node) -> bool:
    """Says whether a call's result has the same set of values as its first operand."""
    if is_cast(node):
        source, result = first_input(node).meta["val"], node.meta["val"]
        return is_integer(source) and is_integer(result) and result.dtype in (source.dtype, torch.int64)
    return family(node) in _KEEPING_ALL and "dtype" not in arguments(node)


def holder_of_elements(node: Node) -> Node:
    """Gives the earliest tensor that has the same set of values."""
    while keeps_all_elements(node):
        node = first_input(node)
    return node


def holder_of_first_element(node: Node) -> Node:
    """Gives the earliest tensor that has the same first element."""
    while True:
        op = aten_op(node)
        is_first = op is aten.select.int and arguments(node)["index"] == 0
        starts_there = op is aten.slice.Tensor and arguments(node)["start"] in (0, None)
        if not (is_first or starts_there or keeps_all_elements(node)):
            return node
        node = first_input(node)
