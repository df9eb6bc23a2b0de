"""Checks indices, since a GPU would silently read or write outside a tensor.

An index that is proved to be in range needs no check. An index that is an input is checked before the
delegates. An index that the model computes is clamped where it is used, and is checked after the delegates.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import Checklist, input_position, origin_of_elements
from ptekit.exir_ext.checks.extents import Extent, extent_of, formula_of
from ptekit.exir_ext.checks.kinds import Holds, Indexes
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import written_placeholders
from ptekit.exir_ext.graph.branches import is_in_branch
from ptekit.exir_ext.graph.decompose import decomposition_of, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, display_name, set_arguments
from ptekit.exir_ext.graph.provenance import file_and_line, source_line
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.intervals.analysis import Intervals
from ptekit.exir_ext.intervals.interval import Interval, is_integer
from ptekit.exir_ext.safeguards.cpu_calls import keep_on_cpu

# These operators take `index` along `dim`.
_ALONG_AN_AXIS = {
    *("gather", "index_select", "index_copy", "index_add", "index_reduce", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
# These operators take a list of `indices`, one for each leading axis.
_BY_LISTS = {"index", "index_put"}
# In PyTorch, only these operators count a negative index from the end.
_FROM_THE_END = {*_BY_LISTS, "index_fill", "take", "put"}
_NAMES_OF_INDICES = ("index", "indices", "target")
# The dtypes that the runtime's kernels take as indices.
_CHECKABLE = (torch.int64, torch.int32)


@dataclass(frozen=True)
class _IndexUse:
    """A call's use of an integer tensor to index an axis of some length."""

    call: Node
    index: Node
    length: int | torch.SymInt
    may_be_negative: bool

    @property
    def widest(self) -> Interval:
        """Returns the interval of the indices that are valid where the axis is at its longest."""
        longest = upper_bound(self.length) or 0
        return Interval(-longest if self.may_be_negative else 0, longest - 1)

    def describe(self) -> str:
        line = file_and_line(source_line(self.call))
        return display_name(aten_op(self.call)) + (f" at {line}" if line else "")


def check_indices(editor: Editor, checklist: Checklist, may_be_delegated: Callable[[Node], bool]) -> None:
    """Checks the indices of the calls that a delegate may take. A CPU kernel checks its own.

    In a method with state, indices that are inputs are checked for CPU calls too, before any state changes.
    """
    _expose_indexing(editor, may_be_delegated)
    has_state = bool(written_placeholders(editor.program))
    uses = [use for node in editor.graph.nodes for use in _uses(node) if has_state or may_be_delegated(node)]
    unchecked = [use for use in uses if is_in_branch(use.call) or not _check_as_input(editor, checklist, use)]
    computed = [use for use in unchecked if may_be_delegated(use.call)]
    if not computed:
        return
    intervals = Intervals(editor.constants, checklist.domain)
    for position, node in enumerate(programs.user_inputs(editor.program)):
        if position in checklist.input_intervals:
            intervals.assume(node, checklist.input_intervals[position])
    for node in editor.graph.nodes:
        if is_integer(node.meta.get("val")):
            intervals(node)
    for use in computed:
        shortest = intervals.of_size(use.length).low
        always_valid = Interval(-shortest if use.may_be_negative else 0, shortest - 1)
        if not intervals(use.index) <= always_valid:
            _check_as_computed(editor, checklist, use)


def _expose_indexing(editor: Editor, may_be_delegated: Callable[[Node], bool]) -> None:
    """Decomposes the operators that index internally, as a loss does with its target."""
    for node in list(editor.graph.nodes):
        if not hasattr(aten_op(node), "overloadpacket") or any(_uses(node)):
            continue
        candidates = (arguments(node).get(name) for name in _NAMES_OF_INDICES)
        has_indices = any(isinstance(arg, Node) and is_integer(arg.meta["val"]) for arg in candidates)
        if not has_indices or not may_be_delegated(node) or programs.depends_on_data(node):
            continue
        traced = decomposition_of(node, fully=True)
        if traced and any(any(_uses(part)) for part in traced.graph.nodes):
            inline(editor, node, traced)


def _uses(node: Node) -> Iterator[_IndexUse]:
    op = aten_op(node)
    if getattr(op, "namespace", None) != "aten":
        return
    name = op.overloadpacket.__name__
    for index, length in _indices_and_lengths(name, node):
        if isinstance(index, Node) and is_integer(index.meta["val"]):
            yield _IndexUse(node, index, length, name in _FROM_THE_END)


def _indices_and_lengths(name: str, node: Node) -> Iterator[tuple[Any, Any]]:
    """Yields each index argument of a call, with the length of the axis that it indexes."""
    if name in ("embedding", "embedding_bag"):
        yield arguments(node)["indices"], arguments(node)["weight"].meta["val"].shape[0]
    elif name == "one_hot":
        yield arguments(node)["self"], node.meta["val"].shape[-1]
    elif name in ("take", "put"):
        yield arguments(node)["index"], arguments(node)["self"].meta["val"].numel()
    elif name in _ALONG_AN_AXIS:
        args = arguments(node)
        yield args["index"], (args["self"].meta["val"].shape or [1])[args["dim"]]
    elif name in _BY_LISTS:
        args = arguments(node)
        axis = 0
        for index in args["indices"]:
            yield index, args["self"].meta["val"].shape[axis]
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            axis += index.meta["val"].dim() if is_mask else 1


def _check_as_input(editor: Editor, checklist: Checklist, use: _IndexUse) -> bool:
    """Proves an index in range, or checks it before the delegates. Returns False if it can do neither."""
    length = formula_of(use.length)
    if not checklist.knows(length):
        return False
    extent = extent_of(editor, checklist, use.index)
    if extent and _check_ends(editor, checklist, use, extent):
        return True
    origin = origin_of_elements(use.index)
    position = input_position(editor, origin)
    if position is None or origin.meta["val"].dtype not in _CHECKABLE:
        return False
    _check_elements(editor, checklist, use, origin, f"each element of {origin.name}")
    checklist.input_intervals[position] = use.widest & checklist.input_intervals.get(position, use.widest)
    return True


def _check_ends(editor: Editor, checklist: Checklist, use: _IndexUse, extent: Extent) -> bool:
    """Checks only the least and the largest index, and says whether that is enough."""
    length = formula_of(use.length)
    least_valid = -length if use.may_be_negative else 0
    conditions = (extent.low >= least_valid, extent.high < length)
    unproved = [condition for condition in conditions if not checklist.domain.proves(condition)]
    if unproved and not extent.is_tight:
        return False
    for condition in unproved:
        requirement = f"{checklist.in_words(editor.program, condition)}, for the indices of {use.describe()}"
        checklist.add(Holds(checklist.term(condition), requirement))
    return True


def _check_as_computed(editor: Editor, checklist: Checklist, use: _IndexUse) -> None:
    """Clamps an index where it is used, and checks it after the delegates."""
    if is_in_branch(use.call) or not checklist.knows(formula_of(use.length)):
        keep_on_cpu(
            use.call, "only its CPU kernel can check indices in a branch, or into a data-dependent size"
        )
        return
    origin = origin_of_elements(use.index)
    checked = origin if origin.meta["val"].dtype in _CHECKABLE else use.index
    _check_elements(editor, checklist, use, checked, "each index")
    clamped = editor.call(use.call, aten.clamp.default, use.index, use.widest.low, use.widest.high)
    _replace_index(use, clamped)


def _replace_index(use: _IndexUse, clamped: Node) -> None:
    """Replaces only the tensor's first use as an index, since it may also be the values or another index."""
    args = arguments(use.call)
    if isinstance(args.get("indices"), list | tuple):
        indices = list(args["indices"])
        indices[indices.index(use.index)] = clamped
        set_arguments(use.call, indices=indices)
    else:
        name = next(name for name in ("index", "indices", "self") if name in args)
        set_arguments(use.call, **{name: clamped})


def _check_elements(editor: Editor, checklist: Checklist, use: _IndexUse, tensor: Node, subject: str) -> None:
    length = formula_of(use.length)
    low = checklist.in_words(editor.program, -length if use.may_be_negative else sympy.Integer(0))
    high = checklist.in_words(editor.program, length - 1)
    check = Indexes(
        source=checklist.source(editor, tensor),
        length=checklist.term(length),
        may_be_negative=use.may_be_negative,
        requirement=f"{subject} is from {low} to {high}, for {use.describe()}",
    )
    checklist.add(check)
