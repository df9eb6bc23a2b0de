"""Sizes and numbers that depend on the values in a tensor, which PyTorch traces as unbacked symbols."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.axes import InputAxes
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, first_input, is_getitem
from ptekit.exir_ext.graph.programs import depends_on_data

# The operator for each function in the formula of a size, by the name of its class in SymPy or in PyTorch.
_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def is_source(node: Node) -> bool:
    """Says whether a node is a call such as `nonzero` or `item`, or one of its results."""
    return depends_on_data(first_input(node) if is_getitem(node) else node)


def symbolic_sizes(node: Node) -> Iterator[Any]:
    """Yields the symbolic sizes of a node's results, and the results that are symbolic numbers."""
    for value in tree_leaves(node.meta.get("val")):
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                yield size


def data_symbols(*nodes: Node) -> set[sympy.Symbol]:
    """Returns the symbols in these nodes' results that depend on data."""
    sizes = (size for node in nodes for size in symbolic_sizes(node))
    return {symbol for size in sizes for symbol in free_unbacked_symbols(size.node.expr)}


def axis_with(node: Node, formula: sympy.Expr) -> int | None:
    """Returns the first axis of a node's tensor that has this size, if there is one."""
    sizes = getattr(node.meta.get("val"), "shape", ())
    return next((axis for axis, size in enumerate(sizes) if _has_formula(size, formula)), None)


def _has_formula(size: Any, formula: sympy.Expr) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr == formula


def read_sizes_at_their_sources(editor: Editor) -> None:
    """Makes each `sym_size` of a data-dependent size read the call that first gives that size.

    The CPU can then compute and check the size without waiting for a delegate's result.
    """
    if not any(map(is_source, editor.graph.nodes)):
        return
    for node in editor.calls(aten.sym_size.int):
        if not isinstance(node.meta["val"], torch.SymInt):
            continue
        formula = node.meta["val"].node.expr
        tensor = first_input(node)
        earliest = _earliest_with(tensor, formula)
        if is_source(earliest):
            if earliest is not tensor:
                node.args = (earliest, axis_with(earliest, formula))
        elif data_symbols(node):
            editor.replace(node, SizeCalls(editor, before=node).compute(formula))
        elif axis_with(earliest, formula) is not None and data_symbols(tensor):
            node.args = (earliest, axis_with(earliest, formula))


def _earliest_with(tensor: Node, formula: sympy.Expr) -> Node:
    """Follows a size back from a tensor through the operands that have it too."""
    while not is_source(tensor):
        call = first_input(tensor) if is_getitem(tensor) else tensor
        earlier = [operand for operand in call.all_input_nodes if axis_with(operand, formula) is not None]
        if not earlier:
            break
        tensor = earlier[0]
    return tensor


class SizeCalls:
    """Inserts, before one node, the calls that compute formulas of sizes."""

    def __init__(self, editor: Editor, before: Node) -> None:
        self._editor = editor
        self._before = before
        self._computed: dict[sympy.Expr, Any] = {}

    def compute(self, formula: sympy.Expr) -> Any:
        """Returns the node that has a formula's value, or the value itself if it is a constant."""
        if formula.is_Integer:
            return int(formula)
        if formula not in self._computed:
            self._computed[formula] = self._read(formula) if formula.is_Symbol else self._combine(formula)
        return self._computed[formula]

    def _combine(self, formula: sympy.Expr) -> Any:
        name = type(formula).__name__
        if name in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
            base, exponent = formula.args
            op, terms = operator.mul, [base] * int(exponent)
        elif name in _OPERATORS:
            op, terms = _OPERATORS[name], list(formula.args)
        else:
            raise PtekitError(f"ExecuTorch's runtime cannot compute the size {formula}")
        return reduce(lambda left, right: self._call(op, left, right), map(self.compute, terms))

    def _read(self, symbol: sympy.Symbol) -> Any:
        """Reads a symbol from the first node that has it."""
        for node in self._editor.graph.nodes:
            if node is self._before:
                break
            if _has_formula(node.meta.get("val"), symbol):
                return node
            if (axis := axis_with(node, symbol)) is not None:
                return self._call(aten.sym_size.int, node, axis)
        # An input's axis may be derived from the symbol, as `2 * n + 1` is.
        derived = InputAxes(self._editor.program).axis_by_symbol[symbol]
        scale, _, offset = derived.affine
        size = self._call(aten.sym_size.int, derived.input, derived.number)
        return self._call(operator.floordiv, self._call(operator.sub, size, int(offset)), int(scale))

    def _call(self, op: Any, *args: Any) -> Node:
        return self._editor.call(self._before, op, *args)


@contextmanager
def data_ranges_kept(environment: ShapeEnv | None) -> Iterator[None]:
    """Undoes what the block does to the ranges of data-dependent sizes.

    PyTorch narrows a range when a decomposition assumes that a size is not 0, and no file would check that.
    """
    ranges = environment.var_to_range if environment else {}
    before = {symbol: limits for symbol, limits in ranges.items() if free_unbacked_symbols(symbol)}
    try:
        yield
    finally:
        ranges.update(before)
